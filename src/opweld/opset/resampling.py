"""Reading a tensor between its elements: resizing, and sampling at given places."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from opweld.dtypes import DType, f32, f64, i64
from opweld.ir import Shape, Size, Value, check, composite
from opweld.ir.sizes import estimate
from opweld.opset import elementwise as e
from opweld.opset.libm import round_even
from opweld.opset.reductions import reduce_sum
from opweld.opset.sources import iota, known_scalar, literal, size_of, tensor_of
from opweld.opset.taps import gather_taps, repeat_each, sample_taps, weight_type
from opweld.opset.views import reshape, unsqueeze

_FINEST_EXACT = 256  # the denominator of a scale whose products with sizes are exact in float32
_REACHES = {"linear": 1, "cubic": 2}
_HALF = 0.5 + 1e-6  # ONNX Runtime takes a position this near to a tie for one
_ROUNDINGS: dict[str, Callable[[Value], Value]] = {
    "floor": e.floor,
    "ceil": e.ceil,
    "round_prefer_floor": lambda x: e.ceil(x - _HALF),
    "round_prefer_ceil": lambda x: e.floor(x + _HALF),
    "even": round_even,
}
# The coordinates and roundings for which a whole scale repeats each element.
_REPEATING = {
    ("asymmetric", "floor"),
    ("tf_half_pixel_for_nn", "floor"),
    *itertools.product(
        ("half_pixel", "pytorch_half_pixel"), ("round_prefer_floor", "round_prefer_ceil")
    ),
}

Taps = tuple[Value, Value | None]  # places and any weights, with the taps along the first axis


class Filter(NamedTuple):
    """`rounding` is for the mode "nearest", and `cubic` is the coefficient of the mode "cubic"."""

    mode: str
    rounding: str = "even"
    cubic: float = -0.75
    exclude_outside: bool = False
    antialias: bool = False

    def weight(self, distance: Value) -> Value:
        d, a = e.absolute(distance), self.cubic
        if self.mode == "linear":
            return e.maximum(1 - d, 0)
        far = e.minimum(d, 2)
        near = ((a + 2) * d - (a + 3)) * d * d + 1
        return e.where(e.less(d, 1), near, (((far - 5) * far + 8) * far - 4) * a)

    def slope(self, offset: Value) -> Value:
        """The derivative of a tap's weight. At a corner, it is the one to the right."""
        d, a = e.absolute(offset), self.cubic
        outward = literal(-1, d.dtype)
        if self.mode == "cubic":
            near, far = (3 * (a + 2) * d - 2 * (a + 3)) * d, ((3 * d - 10) * d + 8) * a
            outward = e.where(e.less(d, 1), near, far)
        return e.where(e.less(offset, 0), -outward, outward)

    def taps(self, position: Value) -> Taps:
        """The whole numbers around a position, still as floats, and their weights."""
        if self.mode == "nearest":
            check(self.rounding in _ROUNDINGS, f"there is no rounding {self.rounding!r}")
            return unsqueeze(_ROUNDINGS[self.rounding](position), [0]), None
        check(self.mode in _REACHES, f"there is no mode {self.mode!r}")
        reach = _REACHES[self.mode]
        offsets = literal(list(range(1 - reach, reach + 1)), position.dtype)
        places = e.floor(position) + unsqueeze(offsets, range(1, 1 + position.rank))
        return places, self.weight(places - position)


def index_within(place: Value, size: Size) -> Value:
    return e.as_dtype(e.clipped(place, 0, tensor_of(size - 1, place.dtype)), i64)


def is_inside(place: Value, size: Size) -> Value:
    return e.is_within(place, 0, tensor_of(size - 1, place.dtype))


def scaled_size(size: Size, scale: Value, dtype: DType = f32) -> Size:
    """Rounded down from a product in `dtype`."""
    number = known_scalar(scale)
    if number is not None:
        check(0 < number < math.inf, f"the scale {number} is not positive and finite")
        above, below = number.as_integer_ratio()
        if below <= _FINEST_EXACT:
            return size * above // below
    return size_of(e.as_dtype(tensor_of(size, dtype) * e.as_dtype(scale, dtype), i64), signed=False)


def unless_same_size(old: Shape, new: Shape, scales: Sequence[Value]) -> list[Value]:
    """The float64 scales, which all become 1 if no size changes, so that the input is copied."""
    numbers = list(map(known_scalar, scales))
    # From 1.5 on, only a size of 1 stays as it is, and resampling that copies it too.
    may_idle = [n is None or 1 < n < 1.5 for n in numbers]
    if not any(may_idle) or any(n is not None and not 1 <= n < 2 for n in numbers):
        return list(scales)
    if any(isinstance(b - a, int) and a != b for a, b in zip(old, new, strict=True)):
        return list(scales)
    if old == new:
        return [literal(1, f64) for _ in scales]
    changes = reduce_sum(e.absolute(tensor_of(old) - tensor_of(new)), axes=(0,))
    is_same = e.equal(reshape(changes, shape=()), 0)
    return [
        e.where(is_same, literal(1, f64), scale) if may else scale
        for scale, may in zip(scales, may_idle, strict=True)
    ]


def _in_single(x: Value) -> Value:
    return e.as_dtype(e.as_dtype(x, f32), f64)


class Stretch(NamedTuple):
    """An axis becomes `size` long, and grows by `new` for each `old`. Those are float64 scalars."""

    size: Size
    old: Value
    new: Value

    def is_idle(self) -> Value | None:
        """Whether the scale is 1 in this run. It is None if it never is."""
        old, new = known_scalar(self.old), known_scalar(self.new)
        return e.equal(self.old, self.new) if None in (old, new) or old == new else None

    def positions(self, size: Size, coordinates: str, filter: Filter) -> Value:
        """Where in the input each element of the result lies."""
        i = e.as_dtype(iota(count=self.size), f64)
        # The float32 nearest to 0.2 is above it. Only in float32 is 1 / 0.2 then 5, and not 4.99.
        rounded = _in_single if filter.mode == "nearest" else lambda x: x
        scale, count = rounded(self.new / self.old), tensor_of(self.size, f64)
        edges, length = rounded((i + 0.5) / scale), tensor_of(size, f64)
        match coordinates:
            case "half_pixel":
                places = edges - 0.5
            case "half_pixel_symmetric":
                kept = rounded(count / rounded(length * scale))
                places = rounded((i + 0.5) / scale - 0.5 + rounded(length * 0.5 * (1 - kept)))
            case "pytorch_half_pixel":
                places = e.where(e.less(1, count), edges - 0.5, i)
            case "align_corners":
                places = rounded(i * (length - 1) / e.maximum(count - 1, 1))
            case "tf_half_pixel_for_nn":
                places = edges
            case _:
                check(coordinates == "asymmetric", f"there are no coordinates {coordinates!r}")
                places = rounded(i / scale)
        idle = self.is_idle()
        return e.where(idle, i, places) if idle else places


def _tables(size: Size, stretch: Stretch, positions: Value, filter: Filter) -> list[Value]:
    """The indices for `gather_taps`, and any weights. Past an axis's ends, the last repeats."""
    if filter.antialias and filter.mode in _REACHES:
        squash = e.minimum(stretch.new / stretch.old, 1)
        reach = e.ceil(_REACHES[filter.mode] / squash)
        offsets = e.as_dtype(iota(count=2 * size_of(e.as_dtype(reach, i64), signed=False)), f64)
        places = e.floor(positions) + unsqueeze(offsets + 1 - reach, [1])
        weights: Value | None = filter.weight((places - positions) * squash)
    else:
        places, weights = filter.taps(positions)
    indices = index_within(places, size)
    if weights is None:
        return [indices]
    if filter.exclude_outside:
        weights *= e.as_dtype(is_inside(places, size), f64)
    if filter.exclude_outside or filter.antialias:
        weights /= reduce_sum(weights, axes=(0,))
    if idle := stretch.is_idle():  # an axis that is not scaled must not spread a NaN
        indices = e.where(e.logical_and(idle, e.equal(weights, 0)), literal(-1, i64), indices)
    return [indices, weights]


def resampled(x: Value, along: Mapping[int, tuple[Stretch, Value]], filter: Filter) -> Value:
    """`x` at some positions along each of these axes. Short filters take two axes at a time."""
    y, axes = x, sorted(along)
    while axes:
        count = 1 if filter.antialias or len(axes) % 2 else 2
        now, axes = tuple(axes[:count]), axes[count:]
        tables = [_tables(x.shape[axis], *along[axis], filter) for axis in now]
        weights = [e.as_dtype(each, weight_type(x)) for _, *some in tables for each in some]
        dtype = weight_type(x) if axes and weights else x.dtype
        y = gather_taps(y, *(indices for indices, *_ in tables), *weights, axes=now, dtype=dtype)
    return y


def _whole_factor(size: Size, stretch: Stretch) -> Size | None:
    """The scale, if it is known to be a whole number."""
    old, new = known_scalar(stretch.old), known_scalar(stretch.new)
    if size == 1:
        return stretch.size
    if old is None:  # the scale is the ratio of two symbolic sizes
        factor = estimate(stretch.size) // max(estimate(size), 1)
    else:
        factor = int(new / old) if old and new and new % old == 0 else 0
    return factor if factor and stretch.size == size * factor else None


def stretched(
    x: Value, stretches: Mapping[int, Stretch], coordinates: str, filter: Filter
) -> Value:
    if filter.mode == "nearest" and (coordinates, filter.rounding) in _REPEATING and stretches:
        factors = {axis: _whole_factor(x.shape[axis], each) for axis, each in stretches.items()}
        whole = {axis: factor for axis, factor in factors.items() if factor is not None}
        if len(whole) == len(factors):
            return repeat_each(x, times=tuple(whole.get(axis, 1) for axis in range(x.rank)))
    along = {
        axis: (stretch, stretch.positions(x.shape[axis], coordinates, filter))
        for axis, stretch in stretches.items()
    }
    return resampled(x, along, filter)


def for_weighting(x: Value, filter: Filter) -> Value:
    """In a dtype that the filter can mix elements in."""
    return x if filter.mode == "nearest" else e.as_dtype(x, weight_type(x))


@composite
def resize(
    x: Value,
    *,
    shape: Shape,
    scales: tuple[float, ...] = (),
    mode: str,
    coordinates: str,
    rounding: str = "round_prefer_floor",
    cubic: float = -0.75,
    exclude_outside: bool = False,
) -> Value:
    """ONNX's Resize. Without `scales`, each is the ratio of the two sizes."""
    check(len(shape) == x.rank and len(scales) in (0, x.rank), f"needs sizes for {x.rank} axes")
    filter = Filter(mode, rounding, cubic, exclude_outside)
    factors = unless_same_size(x.shape, shape, [literal(scale, f64) for scale in scales])
    stretches = {
        axis: Stretch(count, literal(1, f64), factors[axis])
        if factors
        else Stretch(count, tensor_of(size, f64), tensor_of(count, f64))
        for axis, (size, count) in enumerate(zip(x.shape, shape, strict=True))
        if size != count or (factors and known_scalar(factors[axis]) != 1)
    }
    return stretched(x, stretches, coordinates, filter)


def tables_of(space: Shape, taps: Sequence[Taps], dtype: DType) -> list[Value]:
    """For `sample_taps`, from the taps of each spatial axis. A tap outside counts for nothing."""
    indices = [
        e.as_dtype(e.where(is_inside(places, size), places, literal(-1, places.dtype)), i64)
        for size, (places, _) in zip(space, taps, strict=True)
    ]
    return [*indices, *(e.as_dtype(weights, dtype) for _, weights in taps if weights)]


def sampled(x: Value, images: Value, taps: Sequence[Taps]) -> Value:
    """[batch, channels, *space] at some points, channels last."""
    return sample_taps(x, images, *tables_of(x.shape[2:], taps, weight_type(x)))
