"""Copying between layouts, in an order that suits the cache."""

import math
from collections.abc import Sequence
from functools import cache

from opweld.dsl.control import choose, loop, vectors
from opweld.dsl.function import target
from opweld.dsl.layout import Run, merge_axes
from opweld.dsl.memory import Ptr
from opweld.dsl.routine import Parameter, PointerTo, Routine
from opweld.dsl.values import Val, minimum, transposed
from opweld.dsl.view import Point, View, unravel
from opweld.dtypes import DType, i64
from opweld.ir.sizes import ceil_div, estimate
from opweld.kernels.core.rows import Rows
from opweld.kernels.core.task import share
from opweld.kernels.loops.nest import Body, count_of, sweep

_SQUARE, _BLOCK = 8, 64  # a transpose goes by blocks, and within them by squares in registers


def copy_view(source: View, destination: View) -> None:
    layouts = [source.layout, destination.layout]
    runs = merge_axes(source.shape, destination.layout.order, layouts)
    lanes = target().tiling.lanes(source.dtype)

    def move(point: Point) -> None:
        destination.store(point, source.load(point))

    # The source's order in memory, which may differ.
    read = sorted(runs, key=lambda run: -abs(estimate(source.strides[run.axis])) or -math.inf)
    in_order = read[-1:] == runs[-1:] or source.strides[runs[-1].axis] == 0
    if in_order or source.dtype.is_complex or estimate(runs[-1].size) < _SQUARE:
        sweep(runs, lanes, 4, move)
    elif (
        source.strides[read[-1].axis] == destination.strides[runs[-1].axis] == 1
        and estimate(read[-1].size) >= 2 * _SQUARE
    ):
        _transpose(source, destination, runs, read[-1])
    else:
        _gather_lines(runs[-1], [run for run in read if run != runs[-1]], 2 * lanes, move)


def _gather_lines(written: Run, others: Sequence[Run], lanes: int, move: Body) -> None:
    """Gather in an order in which each vector reuses the cache lines of the one before."""
    axis, size = written
    units = ceil_div(size, lanes) * count_of(others)
    with loop(*share(units, cycles=units * lanes * 2)) as unit:
        line = Point(unravel(unit % count_of(others), others))
        start = unit // count_of(others) * lanes
        stop = minimum(start + lanes, size)
        vectors(size, lanes, lambda at, n: move(line.along(axis, at, lanes, n)), start, stop)


def _transpose(source: View, destination: View, runs: Sequence[Run], read: Run) -> None:
    """The source is contiguous along `read`, and the destination along the last of `runs`."""
    written = runs[-1]
    blocks = [Run(a, ceil_div(n, _BLOCK) if a in (read.axis, written.axis) else n) for a, n in runs]
    # Neighbouring units then read neighbouring memory, and write next to what they have written.
    blocks.sort(key=lambda run: run.axis in (read.axis, written.axis))
    with loop(*share(count_of(blocks), cycles=count_of(runs))) as unit:
        corner = Point(unravel(unit, blocks))
        corner = corner.moved({axis: corner[axis] * _BLOCK for axis, _ in (read, written)})
        _transpose_routine(source.dtype)(
            source.pointer(corner.index),
            source.strides[written.axis],
            destination.pointer(corner.index),
            destination.strides[read.axis],
            *(minimum(size - corner[axis], _BLOCK) for axis, size in (written, read)),
        )


def transpose_square(source: Rows, destination: Rows, lanes: int) -> None:
    for k, row in enumerate(transposed([source.row(k).load(lanes) for k in range(lanes)])):
        destination.row(k).store(row)


@cache
def _transpose_routine(dtype: DType) -> Routine:
    """The routine that transposes one block of `rows` by `columns`. All copies share it."""

    def body(source: Ptr, pitch: Val, to: Ptr, to_pitch: Val, rows: Val, columns: Val) -> None:
        lanes = min(target().tiling.lanes(dtype), _SQUARE)
        with loop(0, columns, lanes) as j, loop(0, rows, lanes) as i:
            corner, to_corner = source + i * pitch + j, to + j * to_pitch + i

            def whole() -> None:
                transpose_square(Rows(corner, pitch), Rows(to_corner, to_pitch), lanes)

            def edge() -> None:
                with loop(minimum(columns - j, lanes)) as b, loop(minimum(rows - i, lanes)) as a:
                    to_corner[b * to_pitch + a] = corner[a * pitch + b]

            choose((i + lanes <= rows) & (j + lanes <= columns), whole, edge)

    parameters: list[Parameter] = [PointerTo(dtype), i64, PointerTo(dtype), i64, i64, i64]
    return Routine(f"opweld_transpose_{dtype}", parameters, body=body)
