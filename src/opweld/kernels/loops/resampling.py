"""Weighted sums of gathered elements along one axis or two: resizing, and sampling at points."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple

from opweld.dsl.control import choose, loop, vectors
from opweld.dsl.function import target
from opweld.dsl.layout import Layout, Run, merge_axes
from opweld.dsl.memory import stack
from opweld.dsl.shuffles import permuted
from opweld.dsl.storage import convert
from opweld.dsl.values import Int, Val, Var, clamp, fma, lane_bits, minimum, val, where
from opweld.dsl.view import Point, View, unravel
from opweld.dtypes import DType, f32, i32
from opweld.ir.sizes import Size, at_most, ceil_div, estimate, product, round_up
from opweld.kernels.core.formats import Format
from opweld.kernels.core.group import Epilogue
from opweld.kernels.core.registry import AGNOSTIC, Form, Takes, kernel
from opweld.kernels.core.task import common, phase, scratch, share
from opweld.kernels.loops.copying import as_bits, copy_view
from opweld.kernels.loops.elementwise import ELEMENTS
from opweld.kernels.loops.lines import each_point
from opweld.kernels.loops.nest import count_of
from opweld.kernels.loops.strides import with_usual_strides
from opweld.opset import taps
from opweld.opset.libm import round_even

_UNROLLED = 4  # taps
_ROWS = 4  # that share the work of finding a vector's taps
_PIECE = 1 << 12  # elements of a row in a unit of work

_Read = Callable[[Val], Val]  # from an index along an axis to the elements there


class _Taps(NamedTuple):
    """The tables for one axis, whose `size` is that in the input."""

    axis: int
    size: Size
    indices: View
    weights: View | None

    @property
    def count(self) -> Size:
        return self.indices.shape[0]

    def index(self, position: Val, number: Int = 0) -> Val:
        """That of one tap, which is safe to read at."""
        return clamp(self.indices.load(Point({0: number, 1: position})), 0, self.size - 1)

    def mixer(self, position: Val, lanes: int) -> Callable[[_Read], Val]:
        """What sums the taps of one position. It reads the tables now, if they are short."""
        weights = self.weights
        if weights is None:
            index = self.index(position)
            return lambda read: read(index)

        def tap(number: Int) -> tuple[Val, Val, Val]:
            point = Point({0: number, 1: position})
            return self.indices.load(point) >= 0, self.index(position, number), weights.load(point)

        def add(read: _Read, total: Val, tap: tuple[Val, Val, Val]) -> Val:
            counts, index, weight = tap
            return where(counts, fma(read(index).to(weight.dtype), weight, total), total)

        def in_a_loop(read: _Read) -> Val:
            total = Var(val(-0.0, weights.dtype, lanes))
            with loop(self.count) as number:
                total.set(add(read, total.get(), tap(number)))
            return total.get()

        if not isinstance(self.count, int) or not 0 < self.count <= _UNROLLED:
            return in_a_loop
        few = list(map(tap, range(self.count)))
        return lambda read: reduce(partial(add, read), few, val(-0.0, weights.dtype))


@kernel(taps.gather_taps, Form.WHOLE, inputs=[AGNOSTIC, Takes(Format.ND, dtype="any")])
def gather_taps(out: Epilogue, x: View, *tables: View, axes: tuple[int, ...]) -> None:
    """Whatever the layout, the sums along the first axis are the inner ones."""
    indices, weights = tables[: len(axes)], tables[len(axes) :]
    x, y = (x, out.view) if weights else (as_bits(x), as_bits(out.view))
    along = [
        _Taps(axis, x.shape[axis], indices[i], weights[i] if weights else None)
        for i, axis in enumerate(axes)
    ]
    order = [axis for axis in y.layout.order if y.shape[axis] != 1 or axis in axes]
    emit = _by_rows if order[-1] in axes else _by_pixels
    is_turned = x.layout.order[-1] != y.layout.order[-1]
    if is_turned and estimate(product(x.shape)) <= estimate(product(y.shape)):
        alike = View(common(x.dtype, product(x.shape)), Layout.dense(x.shape, y.layout.order))
        with phase():
            copy_view(x, alike)
        with phase():
            emit(alike, y, along, order)
    else:
        emit(x, y, along, order)


def _lanes(dtype: DType, width: Size) -> int:
    """Enough for `width` elements, if one vector holds that many."""
    widest = min(map(target().tiling.lanes, (dtype, f32)))
    return min(widest, 1 << max(estimate(width) - 1, 1).bit_length())


def _store(y: View, point: Point, total: Val) -> None:
    if total.dtype.is_float and not y.dtype.is_float:
        total = convert(ELEMENTS[round_even].emit(total), y.dtype)
    y.store(point, total)


def _by_pixels(x: View, y: View, along: Sequence[_Taps], order: Sequence[int]) -> None:
    """For channels-last. Vectors run along the axes that lie inside the resampled ones."""
    depth = 1 + max(order.index(each.axis) for each in along)
    outer, inner = [Run(axis, y.shape[axis]) for axis in order[:depth]], order[depth:]

    def one_pixel(pixel: Point, x: View) -> None:
        *others, (axis, width) = merge_axes(y.shape, inner, [x.layout, y.layout])
        lanes = _lanes(x.dtype, width)
        mixers = [(each.axis, each.mixer(pixel[each.axis], lanes)) for each in along]

        def mixed(point: Point, left: int) -> Val:
            if not left:
                return x.load(point).splat(lanes)
            own, mix = mixers[left - 1]
            return mix(lambda index: mixed(point.moved({own: index}), left - 1))

        with loop(count_of(others)) as position:
            line = pixel.moved(unravel(position, others))

            def one_vector(at: Val, count: Int) -> None:
                point = line.along(axis, at, lanes, count)
                _store(y, point, mixed(point, len(along)))

            vectors(width, lanes, one_vector)

    steps = ceil_div(product(y.shape[axis] for axis in inner), target().tiling.lanes(f32))
    cost = (steps + 1) * (product(each.count for each in along) + 3)
    with_usual_strides(lambda x: each_point(outer, cost, partial(one_pixel, x=x)), x)


def _by_rows(x: View, y: View, along: Sequence[_Taps], order: Sequence[int]) -> None:
    """For planes. A few rows are mixed down the columns, and then across, from the cache."""
    down, across = along[0] if len(along) == 2 else None, along[-1]
    axis, width = across.axis, y.shape[across.axis]
    others = [Run(each, y.shape[each]) for each in order if each != axis]
    *planes, (row_axis, height) = others or [Run(axis, 1)]
    rows = next(n for n in range(1, _ROWS + 1) if n == _ROWS or at_most(height, n))
    lanes = _lanes(x.dtype, width)
    piece: Size = _PIECE
    if down and down.weights:
        piece, pitch = width + lanes, round_up(across.size + lanes, lanes)
        mixed_rows = scratch(down.weights.dtype, rows * pitch)
    else:  # a window must fit in a row of the input
        lanes = min(lanes, 1 << max(estimate(across.size), 4).bit_length() - 1)

    def source(row: Point, number: int) -> View:
        if down and down.weights:
            line = View(mixed_rows + number * pitch, Layout.dense((pitch,)))
            _mix_down(x, row, down, across, line, lanes)
            return line
        if down:
            row = row.moved({down.axis: down.index(row[down.axis])})
        return View(x.pointer(row.index), Layout((across.size,), (x.strides[axis],)))

    def one_vector(points: Sequence[Point], lines: Sequence[View], at: Val, count: Int) -> None:
        totals = _mix_across(lines, across, Point().along(1, at, lanes, count))
        for point, total in zip(points, totals, strict=True):
            _store(y, point.along(axis, at, lanes, count), total)

    blocks, pieces = ceil_div(height, rows), 1 if down and down.weights else ceil_div(width, piece)
    reads = width * across.count + (across.size * down.count if down else 0)
    cycles = count_of(others) * (reads // 4 + 20)
    with loop(*share(count_of(planes) * blocks * pieces, cycles=cycles)) as unit:
        plane, first = Point(unravel(unit // pieces // blocks, planes)), unit // pieces % blocks
        points = [
            plane.moved({row_axis: minimum(first * rows + i, height - 1)}) for i in range(rows)
        ]
        lines = [source(point, i) for i, point in enumerate(points)]
        start = unit % pieces * piece
        stop = minimum(start + piece, width)
        vectors(width, lanes, partial(one_vector, points, lines), start, stop)


def _mix_down(x: View, row: Point, down: _Taps, across: _Taps, line: View, lanes: int) -> None:
    mix = down.mixer(row[down.axis], lanes)

    def one_vector(at: Val, count: Int) -> None:
        point = row.along(across.axis, at, lanes, count)
        total = mix(lambda index: x.load(point.moved({down.axis: index})).splat(lanes))
        line.pointer({0: at}).store(total)

    vectors(across.size, lanes, one_vector)


def _mix_across(lines: Sequence[View], across: _Taps, point: Point) -> list[Val]:
    """A vector for each line. `point` is its place in the tables."""
    weights = across.weights
    if weights is None:
        return _picked(lines, across, point, lines[0].dtype)
    totals = [Var(val(-0.0, weights.dtype, point.lanes)) for _ in lines]
    with loop(across.count) as number:
        tap = point.moved({0: number})
        counts, weight = across.indices.load(tap) >= 0, weights.load(tap)
        for total, picks in zip(totals, _picked(lines, across, tap, weights.dtype), strict=True):
            total.set(where(counts, fma(picks, weight, total), total))
    return [total.get() for total in totals]


def _picked(lines: Sequence[View], across: _Taps, tap: Point, dtype: DType) -> list[Val]:
    """Near neighbours are shuffled out of whole vectors. Others are read one at a time."""
    lanes, (length,), (stride,) = tap.lanes, lines[0].shape, lines[0].strides
    results = [Var(val(0, dtype, lanes)) for _ in lines]

    def index_in(lane: Int) -> Val:
        return across.index(tap[1] + lane, tap[0])

    def by_windows() -> None:
        offsets = (indices - first).to(i32)
        with loop(first, last + 1, lanes) as at:
            start = minimum(at, length - lanes)
            picks = offsets - (start - first).to(i32)
            for line, result in zip(lines, results, strict=True):
                window = (line.origin + start).load(lanes).to(dtype)
                result.set(where(picks >= 0, permuted(window, picks & lanes - 1), result))

    def by_lanes() -> None:
        spilled = stack(dtype, len(lines) * lanes)
        with loop(tap.count) as lane:
            place = Point({0: index_in(lane)})
            for i, line in enumerate(lines):
                spilled[lane + i * lanes] = line.load(place).to(dtype)
        for i, result in enumerate(results):
            result.set((spilled + i * lanes).load(lanes))

    indices, first, last = across.indices.load(tap), index_in(0), index_in(tap.count - 1)
    strays = lane_bits((((indices - first) | (last - indices)) < 0).splat(lanes) & tap.mask)
    is_near = (strays == 0) & (last - first < lanes * lanes // 3)
    choose(is_near & (val(stride) == 1) & (val(length) >= lanes), by_windows, by_lanes)
    return [result.get() for result in results]
