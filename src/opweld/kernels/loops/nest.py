"""Loop nests over the points of a tensor, shared out between tasks."""

from collections.abc import Callable, Sequence

from opweld.dsl.control import loop, vectors
from opweld.dsl.layout import Run, merge_axes
from opweld.dsl.values import minimum
from opweld.dsl.view import Point, unravel
from opweld.ir import Size
from opweld.ir.sizes import ceil_div, product
from opweld.kernels.core.group import Epilogue
from opweld.kernels.core.registry import Form
from opweld.kernels.core.task import share

_PIECE = 128  # vectors of one row in a unit of work, at most

Body = Callable[[Point], None]


def count_of(runs: Sequence[Run]) -> Size:
    return product(run.size for run in runs)


def sweep(runs: Sequence[Run], lanes: int, cost: Size, body: Body, piece: int = _PIECE) -> None:
    """Run `body` on this task's share of `runs`, vectorised along the last. `cost` is per call."""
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


def runs_of(epilogue: Epilogue, axes: Sequence[int]) -> list[Run]:
    if epilogue.group.having(Form.POINT):  # these read the index itself
        return [Run(axis, epilogue.shape[axis]) for axis in axes if epilogue.shape[axis] != 1]
    return merge_axes(epilogue.shape, axes, epilogue.layouts)
