"""Loop nests over the points of a tensor, shared out between tasks."""

from collections.abc import Callable, Sequence

from opweld.dsl.control import choose, loop, vectors
from opweld.dsl.function import target
from opweld.dsl.layout import Run, merge_axes
from opweld.dsl.values import Int, minimum, transposed
from opweld.dsl.view import Point, View, unravel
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
    written, lanes = runs[-1], min(target().tiling.lanes(source.dtype), _SQUARE)
    blocks = [Run(a, ceil_div(n, _BLOCK) if a in (read.axis, written.axis) else n) for a, n in runs]
    # Neighbouring units then read neighbouring memory, and write next to what they have written.
    blocks.sort(key=lambda run: run.axis in (read.axis, written.axis))
    with loop(*share(count_of(blocks), cycles=count_of(runs))) as unit:
        corner = Point(unravel(unit, blocks))
        (top, bottom), (left, right) = (
            (corner[axis] * _BLOCK, minimum((corner[axis] + 1) * _BLOCK, size))
            for axis, size in (read, written)
        )
        with loop(top, bottom, lanes) as i, loop(left, right, lanes) as j:

            def at(down: Int, along: Int) -> Point:
                return corner.moved({read.axis: i + down, written.axis: j + along})

            def whole() -> None:
                square = [source.pointer(at(0, k).index).load(lanes) for k in range(lanes)]
                for k, row in enumerate(transposed(square)):
                    destination.pointer(at(k, 0).index).store(row)

            def edge() -> None:
                with loop(minimum(bottom - i, lanes)) as a, loop(minimum(right - j, lanes)) as b:
                    destination.store(at(a, b), source.load(at(a, b)))

            choose((i + lanes <= bottom) & (j + lanes <= right), whole, edge)


def runs_of(formula: Formula, axes: Sequence[int]) -> list[Run]:
    if formula.group.having(Form.POINT):  # these read the index itself
        return [Run(axis, formula.shape[axis]) for axis in axes if formula.shape[axis] != 1]
    return merge_axes(formula.shape, axes, formula.layouts)
