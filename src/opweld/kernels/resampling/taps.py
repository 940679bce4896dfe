"""Mixing the elements that tables of taps name, with vectors along the channels."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from opweld.dsl.control import choose, loop, when
from opweld.dsl.function import target
from opweld.dsl.layout import Run, merge_axes
from opweld.dsl.storage import convert
from opweld.dsl.values import Int, Number, Val, Var, clamp, fma, maximum, val, where
from opweld.dsl.view import Point, View
from opweld.dtypes import DType, boolean, f32, u64
from opweld.ir.sizes import Size, ceil_div, estimate, product
from opweld.kernels.loops.elementwise import ELEMENTS
from opweld.kernels.loops.lines import each_point, walk
from opweld.kernels.loops.nest import lanes_for
from opweld.opset.libm import round_even

_MOST_UNROLLED = 16  # reads for one result

Mixer = Callable[[Point], Val]
_Known = Sequence[tuple[Val, Val | None]]  # the indices and weights of an axis


class Tap(NamedTuple):
    counts: Val
    place: Val  # safe to read at, even if the tap does not count
    weight: Val | None


class Taps(NamedTuple):
    """For one axis of the input. The tables have the axes of the result, and then one of taps."""

    axis: int
    size: Size
    indices: View
    weights: View | None

    @property
    def number(self) -> Size:
        return self.indices.shape[-1]

    def given(self, point: Point, which: Int) -> Val:
        return self.indices.load(point.moved({self.indices.rank - 1: which}))

    def at(self, point: Point, which: Int = 0) -> Tap:
        index, place = self.given(point, which), point.moved({self.indices.rank - 1: which})
        weight = self.weights.load(place) if self.weights else None
        return Tap(index >= 0, clamp(index, 0, self.size - 1), weight)


def with_mixer(x: View, along: Sequence[Taps], pixel: Point, body: Callable[[Mixer], None]) -> None:
    """Give `body` what mixes the taps of a pixel, first those of the first axis.

    A few taps that all lie inside are read once, and unrolled. Both ways give the same bits.
    """

    def looped() -> None:
        body(partial(_looped, x, along, pixel))

    if not _are_few(along):
        looped()
        return
    few, is_inside = [], val(True, boolean)
    for each in along:
        indices = [each.given(pixel, which) for which in range(estimate(each.number))]
        taps = [(index, each.at(pixel, which).weight) for which, index in enumerate(indices)]
        few.append((each.axis, taps))
        for index in indices:
            is_inside &= index.bitcast(u64) < val(each.size).bitcast(u64)
    choose(is_inside, lambda: body(partial(_unrolled, x, few)), looped)


def _are_few(along: Sequence[Taps]) -> bool:
    reads = product(each.number for each in along)
    are_sums = all(each.weights or each.number == 1 for each in along)
    return are_sums and isinstance(reads, int) and 0 < reads <= _MOST_UNROLLED


def _unrolled(x: View, few: Sequence[tuple[int, _Known]], point: Point) -> Val:
    if not few:
        return x.load(point).splat(point.lanes)
    *earlier, (axis, taps) = few
    total: Number = 0
    for index, weight in taps:
        term = _unrolled(x, earlier, point.moved({axis: index}))
        total = term if weight is None else fma(term.to(weight.dtype), weight, total)
    return val(total)


def _looped(x: View, along: Sequence[Taps], pixel: Point, point: Point) -> Val:
    if not along:
        return x.load(point).splat(point.lanes)
    *earlier, taps = along
    dtype = next((each.weights for each in along if each.weights), x).dtype.computed
    total, is_first = Var(val(0, dtype, point.lanes)), Var(val(True, boolean))
    with loop(taps.number) as which, when((tap := taps.at(pixel, which)).counts):
        term = _looped(x, earlier, pixel, point.moved({taps.axis: tap.place})).to(dtype)
        if tap.weight is None:
            total.set(where(is_first, term, maximum(total, term)))
            is_first.set(False)
        else:
            total.set(fma(term, tap.weight, total))
    return total.get()


def mixing_lanes(dtype: DType, width: Size, most_vectors: int = 1) -> int:
    """No more than `width` elements need."""
    widest = most_vectors * min(map(target().tiling.lanes, (dtype, f32)))
    return lanes_for(estimate(width), widest)


def store_mixed(y: View, point: Point, total: Val) -> None:
    """Integers round to the nearest."""
    if total.dtype.is_float and not y.dtype.is_float:
        total = ELEMENTS[round_even].emit(total)
    y.store(point, total if total.dtype is y.dtype.computed else convert(total, y.dtype))


def mix_pixels(
    x: View, y: View, along: Sequence[Taps], outer: Sequence[int], inner: Sequence[int]
) -> None:
    """The taps vary along the `outer` axes of `y`. The first of `along` is mixed first."""
    channels = merge_axes(y.shape, inner, [x.layout, y.layout])
    lanes = mixing_lanes(x.dtype, channels[-1].size, 1 if _are_few(along) else 4) if channels else 1

    def one_pixel(pixel: Point, mix: Mixer) -> None:
        walk(channels, lanes, lambda point: store_mixed(y, point, mix(point)), pixel)

    steps = ceil_div(product(y.shape[axis] for axis in inner), target().tiling.lanes(f32))
    cost = (steps + 1) * (product(each.number for each in along) + 3)
    runs = [Run(axis, y.shape[axis]) for axis in outer if y.shape[axis] != 1]
    each_point(runs, cost, lambda pixel: with_mixer(x, along, pixel, partial(one_pixel, pixel)))
