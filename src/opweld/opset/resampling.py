"""Reading a tensor between its elements: resizing, and sampling at given places."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from opweld.dtypes import DType, f32, f64, i64
from opweld.ir import Shape, Size, Value, check, composite
from opweld.ir.sizes import at_most, product
from opweld.opset import elementwise as e
from opweld.opset.indexing import gather
from opweld.opset.libm import round_even
from opweld.opset.reductions import reduce_sum
from opweld.opset.sources import iota, known_scalar, literal, size_of, tensor_of
from opweld.opset.views import moved_axis, reshape, squeeze, unsqueeze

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

    def taps(self, position: Value) -> list[tuple[Value, Value | None]]:
        """The whole numbers around a position, still as floats, each with its weight."""
        if self.mode == "nearest":
            check(self.rounding in _ROUNDINGS, f"there is no rounding {self.rounding!r}")
            return [(_ROUNDINGS[self.rounding](position), None)]
        check(self.mode in _REACHES, f"there is no mode {self.mode!r}")
        reach, below = _REACHES[self.mode], e.floor(position)
        places = [below + offset for offset in range(1 - reach, reach + 1)]
        return [(place, self.weight(place - position)) for place in places]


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


def resampled(x: Value, axis: int, positions: Value, filter: Filter, stretch: Stretch) -> Value:
    """`x` at these positions along an axis. Past its ends, the last element repeats."""
    size, rest, idle = x.shape[axis], (1,) * (x.rank - axis - 1), stretch.is_idle()

    def term(place: Value, weight: Value | None) -> Value:
        picked = gather(x, index_within(place, size), axis=axis)
        if weight is None:
            return picked
        weight = e.as_dtype(reshape(weight, shape=(*weight.shape, *rest)), x.dtype)
        if idle:  # an axis that is not scaled, such as the batch, must not spread a NaN
            picked = e.where(e.logical_and(idle, e.equal(weight, 0)), weight, picked)
        return picked * weight

    def kept(place: Value, weight: Value) -> Value:
        return (
            weight * e.as_dtype(is_inside(place, size), f64) if filter.exclude_outside else weight
        )

    if filter.antialias and filter.mode in _REACHES:
        squash = e.minimum(stretch.new / stretch.old, 1)
        reach = e.ceil(_REACHES[filter.mode] / squash)
        offsets = e.as_dtype(iota(count=2 * size_of(e.as_dtype(reach, i64), signed=False)), f64)
        # A row for each tap, so that vectors run across the outputs.
        places = e.floor(positions) + unsqueeze(offsets + 1 - reach, [1])
        weights = kept(places, filter.weight((places - positions) * squash))
        terms = term(places, weights / reduce_sum(weights, axes=(0,)))
        return squeeze(reduce_sum(terms, axes=(axis,)), [axis])
    taps = filter.taps(positions)
    if filter.exclude_outside and len(taps) > 1:
        shares = [(place, kept(place, weight)) for place, weight in taps if weight]
        total = reduce(e.add, (share for _, share in shares))
        taps = [(place, share / total) for place, share in shares]
    return reduce(e.add, itertools.starmap(term, taps))


def cheapest_order(stretches: Mapping[int, Stretch], shape: Shape) -> list[int]:
    """The axes to resample. Inner ones cost the most, so they come when the tensor is smallest."""

    def shrinks(axis: int) -> bool:
        return at_most(stretches[axis].size, shape[axis]) or (
            known_scalar(stretches[axis].old) == 1 and (known_scalar(stretches[axis].new) or 1) < 1
        )

    return sorted(stretches, key=lambda axis: (0, axis) if shrinks(axis) else (1, -axis))


def for_weighting(x: Value, filter: Filter) -> Value:
    """In a dtype that the filter can mix elements in."""
    return x if filter.mode == "nearest" else e.as_dtype(x, f64 if x.dtype is f64 else f32)


def as_dtype_of(y: Value, x: Value) -> Value:
    return e.as_dtype(y if x.dtype.is_float or y.dtype is x.dtype else round_even(y), x.dtype)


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
    y = for_weighting(x, filter)
    factors = unless_same_size(x.shape, shape, [literal(scale, f64) for scale in scales])
    stretches = {
        axis: Stretch(count, literal(1, f64), factors[axis])
        if factors
        else Stretch(count, tensor_of(size, f64), tensor_of(count, f64))
        for axis, (size, count) in enumerate(zip(x.shape, shape, strict=True))
        if size != count or (factors and known_scalar(factors[axis]) != 1)
    }
    for axis in cheapest_order(stretches, x.shape):
        places = stretches[axis].positions(x.shape[axis], coordinates, filter)
        y = resampled(y, axis, places, filter, stretches[axis])
    return as_dtype_of(y, x)


def corners(
    x: Value, batch: Value, taps: Sequence[Sequence[tuple[Value, Value | None]]]
) -> Iterator[Value]:
    """The weighted terms of interpolating [batch, channels, *space] at points, channels last.

    `batch` and the taps of each spatial axis broadcast to the points. A tap outside gives 0.
    """
    count, channels, *space = x.shape
    rows = reshape(moved_axis(x, 1, -1), shape=(count * product(space), channels))
    for corner in itertools.product(*taps):
        row, inside = batch, []
        for size, (place, _) in zip(space, corner, strict=True):
            row = row * tensor_of(size) + index_within(place, size)
            inside.append(is_inside(place, size))
        term = gather(rows, row, axis=0)
        if weights := [weight for _, weight in corner if weight]:
            term *= unsqueeze(e.as_dtype(reduce(e.mul, weights), x.dtype), [-1])
        yield e.where(unsqueeze(reduce(e.logical_and, inside), [-1]), term, literal(0, x.dtype))
