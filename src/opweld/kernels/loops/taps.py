"""Mixing the elements that tables of taps name, with vectors along the channels."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple

from opweld.dsl.control import loop, vectors, when
from opweld.dsl.function import target
from opweld.dsl.layout import Run, merge_axes
from opweld.dsl.storage import convert
from opweld.dsl.values import Int, Val, Var, clamp, fma, maximum, val, where
from opweld.dsl.view import Point, View, unravel
from opweld.dtypes import DType, boolean, f32
from opweld.ir.sizes import Size, ceil_div, estimate, product
from opweld.kernels.loops.elementwise import ELEMENTS
from opweld.kernels.loops.lines import each_point
from opweld.kernels.loops.nest import count_of
from opweld.opset.libm import round_even

_MOST_UNROLLED = 16  # reads for one result

_Read = Callable[[Val], Val]  # from an index along an axis to the elements there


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

    def at(self, point: Point, which: Int = 0) -> Tap:
        point = point.moved({self.indices.rank - 1: which})
        index = self.indices.load(point)
        weight = self.weights.load(point) if self.weights else None
        return Tap(index >= 0, clamp(index, 0, self.size - 1), weight)

    def mixer(
        self, point: Point, dtype: DType, lanes: int, *, unrolled: bool
    ) -> Callable[[_Read], Val]:
        """What mixes the taps of one result, from elements of `dtype`. If unrolled, it reads the
        tables now."""
        zero = val(0, self.weights.dtype if self.weights else dtype, lanes)

        def add(read: _Read, total: Val, tap: Tap) -> Val:
            element = read(tap.place).to(zero.dtype)
            term = element if tap.weight is None else fma(element, tap.weight, total)
            return where(tap.counts, term, total)

        def in_a_loop(read: _Read) -> Val:
            total, is_first = Var(zero), Var(val(True, boolean))
            with loop(self.number) as which, when((tap := self.at(point, which)).counts):
                term = add(read, total.get(), tap)
                total.set(term if self.weights else where(is_first, term, maximum(total, term)))
                is_first.set(False)
            return total.get()

        if self.number != 1 and not (unrolled and self.weights):
            return in_a_loop
        assert isinstance(self.number, int)
        few = [self.at(point, which) for which in range(self.number)]
        return lambda read: reduce(partial(add, read), few, zero)


def are_few(*along: Taps) -> bool:
    """Whether to unroll them."""
    reads = product(each.number for each in along)
    return all(isinstance(each.number, int) for each in along) and estimate(reads) <= _MOST_UNROLLED


def lanes_for(dtype: DType, width: Size, most_vectors: int = 1) -> int:
    """No more than `width` elements need."""
    widest = most_vectors * min(map(target().tiling.lanes, (dtype, f32)))
    return min(widest, 1 << max(estimate(width) - 1, 1).bit_length())


def store_mixed(y: View, point: Point, total: Val) -> None:
    """Integers round to the nearest."""
    if total.dtype.is_float and not y.dtype.is_float:
        total = ELEMENTS[round_even].emit(total)
    y.store(point, total if total.dtype is y.dtype.computed else convert(total, y.dtype))


def mix_pixels(
    x: View, y: View, along: Sequence[Taps], outer: Sequence[int], inner: Sequence[int]
) -> None:
    """The taps vary along the `outer` axes of `y`. The first of `along` is mixed first."""
    unrolled = are_few(*along)

    def one_pixel(pixel: Point) -> None:
        runs = merge_axes(y.shape, inner, [x.layout, y.layout])
        *others, (axis, width) = runs or [Run(inner[-1], 1)]
        lanes = 1 if width == 1 else lanes_for(x.dtype, width, 1 if unrolled else 4)
        dtypes = [x.dtype.computed, *((each.weights or x).dtype.computed for each in along)]
        mixers = [
            each.mixer(pixel, dtype, lanes, unrolled=unrolled)
            for each, dtype in zip(along, dtypes, strict=False)
        ]

        def mixed(point: Point, left: int) -> Val:
            if not left:
                return x.load(point).splat(lanes)
            own, mix = along[left - 1].axis, mixers[left - 1]
            return mix(lambda index: mixed(point.moved({own: index}), left - 1))

        def one_vector(at: Val, count: Int) -> None:
            point = line.along(axis, at, lanes, count)
            store_mixed(y, point, mixed(point, len(along)))

        with loop(count_of(others)) as position:
            line = pixel.moved(unravel(position, others))
            vectors(width, lanes, one_vector)

    steps = ceil_div(product(y.shape[axis] for axis in inner), target().tiling.lanes(f32))
    cost = (steps + 1) * (product(each.number for each in along) + 3)
    runs = [Run(axis, y.shape[axis]) for axis in outer if y.shape[axis] != 1] or [Run(outer[0], 1)]
    each_point(runs, cost, one_pixel)
