"""Loop nests over the points of a tensor, shared out between tasks."""

from collections.abc import Callable, Sequence
from functools import cache

from opweld.dsl.control import choose, loop, vectors
from opweld.dsl.function import target
from opweld.dsl.layout import Run, merge_axes
from opweld.dsl.memory import Ptr
from opweld.dsl.routine import Parameter, PointerTo, Routine
from opweld.dsl.values import Val, minimum, transposed
from opweld.dsl.view import Point, View, unravel
from opweld.dtypes import DType, i64
from opweld.ir import Size
from opweld.ir.sizes import ceil_div, estimate, product
from opweld.kernels.group import Formula
from opweld.kernels.registry import Form
from opweld.kernels.task import share

_PIECE = 128  # vectors: the most of one row that is a single unit of work
_SQUARE, _BLOCK = 8, 64  # a transpose goes by blocks, and within them by squares in registers

Body = Callable[[Point], None]


def count_of(runs: Sequence[Run]) -> Size:
    return product(run.size for run in runs)


def sweep(runs: Sequence[Run], lanes: int, cost: Size, body: Body, piece: int = _PIECE) -> None:
    """This task's share of the points of `runs`, in vectors along the last. Each costs `cost`."""
    if lanes == 1 or not runs:
        with loop(*share(count_of(runs), cycles=count_of(runs) * cost)) as unit:
            body(Point(unravel(unit, runs)))
        return
    *outer, (axis, size) = runs
    pieces, cycles = ceil_div(size, piece * lanes), count_of(outer) * ceil_div(size, lanes) * cost
    with loop(*share(count_of(outer) * pieces, cycles=cycles)) as unit:
        row = Point(unravel(unit // pieces, outer))
        start = unit % pieces * (piece * lanes)
        stop = minimum(start + piece * lanes, size)
        vectors(size, lanes, lambda at, n: body(row.along(axis, at, lanes, n)), start, stop)


def copy_view(source: View, destination: View) -> None:
    layouts = [source.layout, destination.layout]
    runs = merge_axes(source.shape, destination.layout.order, layouts)
    adjacent = [run for run in runs[:-1] if source.strides[run.axis] == 1]
    is_crossed = (
        adjacent and destination.strides[runs[-1].axis] == 1 and not source.dtype.is_complex
    )
    if is_crossed and min(estimate(adjacent[0].size), estimate(runs[-1].size)) >= _SQUARE:
        _transpose(source, destination, runs, adjacent[0])
        return
    lanes = target().tiling.lanes(source.dtype)
    sweep(runs, lanes, 4, lambda point: destination.store(point, source.load(point)))


def _transpose(source: View, destination: View, runs: Sequence[Run], read: Run) -> None:
    """The source is adjacent along `read`, and the destination along the last of `runs`."""
    written = runs[-1]
    blocks = [Run(a, ceil_div(n, _BLOCK) if a in (read.axis, written.axis) else n) for a, n in runs]
    # Neighbouring units then read neighbouring memory, and write next to what they have written.
    blocks.sort(key=lambda run: run.axis in (read.axis, written.axis))
    with loop(*share(count_of(blocks), cycles=count_of(runs))) as unit:
        corner = Point(unravel(unit, blocks))
        corner = corner.moved({axis: corner[axis] * _BLOCK for axis, _ in (read, written)})
        _transposing(source.dtype)(
            source.pointer(corner.index),
            source.strides[written.axis],
            destination.pointer(corner.index),
            destination.strides[read.axis],
            *(minimum(size - corner[axis], _BLOCK) for axis, size in (written, read)),
        )


@cache
def _transposing(dtype: DType) -> Routine:
    """For one block of `rows` by `columns`. It is compiled once, however many copies use it."""

    def body(source: Ptr, pitch: Val, to: Ptr, to_pitch: Val, rows: Val, columns: Val) -> None:
        lanes = min(target().tiling.lanes(dtype), _SQUARE)
        with loop(0, columns, lanes) as j, loop(0, rows, lanes) as i:
            corner, to_corner = source + i * pitch + j, to + j * to_pitch + i

            def whole() -> None:
                square = [(corner + pitch * k).load(lanes) for k in range(lanes)]
                for k, row in enumerate(transposed(square)):
                    (to_corner + to_pitch * k).store(row)

            def edge() -> None:
                with loop(minimum(columns - j, lanes)) as b, loop(minimum(rows - i, lanes)) as a:
                    to_corner[b * to_pitch + a] = corner[a * pitch + b]

            choose((i + lanes <= rows) & (j + lanes <= columns), whole, edge)

    parameters: list[Parameter] = [PointerTo(dtype), i64, PointerTo(dtype), i64, i64, i64]
    return Routine(f"opweld_transpose_{dtype}", parameters, body=body)


def runs_of(formula: Formula, axes: Sequence[int]) -> list[Run]:
    if formula.group.having(Form.POINT):  # these read the index itself
        return [Run(axis, formula.shape[axis]) for axis in axes if formula.shape[axis] != 1]
    return merge_axes(formula.shape, axes, formula.layouts)
