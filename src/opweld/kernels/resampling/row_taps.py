"""Mixing the elements that tables of taps name, with vectors along a resampled axis."""

from collections.abc import Sequence
from functools import partial

from opweld.dsl.control import choose, loop, vectors
from opweld.dsl.layout import Layout, Run
from opweld.dsl.memory import stack
from opweld.dsl.shuffles import permuted
from opweld.dsl.values import Int, Val, Var, fma, lane_bits, minimum, val, where
from opweld.dsl.view import Point, View, unravel
from opweld.dtypes import DType, i32
from opweld.ir.sizes import Size, at_most, ceil_div, estimate, round_up
from opweld.kernels.core.task import scratch, share
from opweld.kernels.loops.nest import count_of
from opweld.kernels.resampling.taps import Mixer, Taps, mixing_lanes, store_mixed, with_mixer

_ROWS = 4  # that share the work of finding a vector's taps
_PIECE = 1 << 12  # elements of a row in a unit of work


def mix_rows(x: View, y: View, along: Sequence[Taps], order: Sequence[int]) -> None:
    """A few rows are mixed down the columns, and then across, while they are in the cache."""
    down, across = along[0] if len(along) == 2 else None, along[-1]
    axis, width = across.axis, y.shape[across.axis]
    others = [Run(each, y.shape[each]) for each in order if each != axis]
    *planes, (row_axis, height) = others or [Run(axis, 1)]
    rows = next(n for n in range(1, _ROWS + 1) if n == _ROWS or at_most(height, n))
    lanes = mixing_lanes(x.dtype, width)
    piece: Size
    pieces: Size
    if down and down.weights:  # pieces would each mix the whole rows down
        piece, pieces, pitch = width + lanes, 1, round_up(across.size + lanes, lanes)
        mixed_rows = scratch(down.weights.dtype, rows * pitch)
    else:
        piece, pieces = _PIECE, ceil_div(width, _PIECE)
        lanes = min(lanes, 1 << max(estimate(across.size), 4).bit_length() - 1)  # fits in a row

    def sources(plane: Point, top: Val) -> list[View]:
        if down and down.weights:
            with loop(rows) as i:
                line = View(mixed_rows + i * pitch, Layout.dense((pitch,)))
                _mix_down(x, row_at(plane, top + i), down, across, line, lanes)
            return [View(mixed_rows + i * pitch, line.layout) for i in range(rows)]
        firsts = (row_at(plane, top + i) for i in range(rows))
        starts = (row.moved({down.axis: down.at(row).place}) if down else row for row in firsts)
        layout = Layout((across.size,), (x.strides[axis],))
        return [View(x.pointer(start.index), layout) for start in starts]

    def row_at(plane: Point, number: Val) -> Point:
        """A short last block repeats its last row."""
        return plane.moved({row_axis: minimum(number, height - 1)})

    def one_vector(points: Sequence[Point], lines: Sequence[View], at: Val, count: Int) -> None:
        totals = _mix_across(lines, across, Point().along(axis, at, lanes, count))
        for point, total in zip(points, totals, strict=True):
            if down and not down.weights:
                total = where(down.at(point).counts, total, 0)
            store_mixed(y, point.along(axis, at, lanes, count), total)

    blocks = ceil_div(height, rows)
    reads = width * across.number + (across.size * down.number if down else 0)
    cycles = count_of(others) * (reads // 4 + 20)
    with loop(*share(count_of(planes) * blocks * pieces, cycles=cycles)) as unit:
        block = unit // pieces
        plane, top = Point(unravel(block // blocks, planes)), block % blocks * rows
        points, lines = [row_at(plane, top + i) for i in range(rows)], sources(plane, top)
        start = unit % pieces * piece
        stop = minimum(start + piece, width)
        vectors(width, lanes, partial(one_vector, points, lines), start, stop)


def _mix_down(x: View, row: Point, down: Taps, across: Taps, line: View, lanes: int) -> None:
    def one_vector(mix: Mixer, at: Val, count: Int) -> None:
        line.pointer({0: at}).store(mix(row.along(across.axis, at, lanes, count)))

    with_mixer(x, [down], row, lambda mix: vectors(across.size, lanes, partial(one_vector, mix)))


def _mix_across(lines: Sequence[View], across: Taps, point: Point) -> list[Val]:
    """A vector for each line."""
    if across.weights is None:
        picks = _picked(lines, across, point, val(0), lines[0].dtype)
        return [where(across.at(point).counts, each, 0) for each in picks]
    totals = [Var(val(0, across.weights.dtype, point.lanes)) for _ in lines]
    with loop(across.number) as which:
        counts, _, weight = across.at(point, which)
        assert weight is not None
        picks = _picked(lines, across, point, which, weight.dtype)
        for total, each in zip(totals, picks, strict=True):
            total.set(where(counts, fma(each, weight, total), total))
    return [total.get() for total in totals]


def _picked(
    lines: Sequence[View], across: Taps, point: Point, which: Val, dtype: DType
) -> list[Val]:
    """Near neighbours are shuffled out of whole vectors. Others are read one at a time."""
    lanes, (length,), (stride,) = point.lanes, lines[0].shape, lines[0].strides
    results = [Var(val(0, dtype, lanes)) for _ in lines]

    def place_in(lane: Int) -> Val:
        return across.at(Point({across.axis: point[across.axis] + lane}), which).place

    def by_windows() -> None:
        with loop(first, last + 1, lanes) as at:
            start = minimum(at, length - lanes)
            picks = offsets.to(i32) - (start - first).to(i32)
            for line, result in zip(lines, results, strict=True):
                window = (line.origin + start).load(lanes).to(dtype)
                result.set(where(picks >= 0, permuted(window, picks & lanes - 1), result))

    def by_lanes() -> None:
        spilled = stack(dtype, len(lines) * lanes)
        with loop(point.count) as lane:
            place = Point({0: place_in(lane)})
            for i, line in enumerate(lines):
                spilled[lane + i * lanes] = line.load(place).to(dtype)
        for i, result in enumerate(results):
            result.set((spilled + i * lanes).load(lanes))

    first, last = place_in(0), place_in(point.count - 1)
    offsets = across.given(point, which) - first
    strays = lane_bits(((offsets | (last - first - offsets)) < 0) & point.mask)
    is_near = (strays == 0) & (last - first < lanes * lanes // 3)
    choose(is_near & (val(stride) == 1) & (val(length) >= lanes), by_windows, by_lanes)
    return [result.get() for result in results]
