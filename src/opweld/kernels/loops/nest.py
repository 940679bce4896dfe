"""Loop nests over the points of a tensor, shared out between tasks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from opweld.dsl.control import loop, repeat_while, vectors
from opweld.dsl.layout import Run, merge_axes
from opweld.dsl.values import Val, Var, maximum, minimum
from opweld.dsl.view import Point, unravel
from opweld.ir import Size
from opweld.ir.sizes import at_most, ceil_div, product
from opweld.kernels.core.group import Epilogue
from opweld.kernels.core.registry import Form
from opweld.kernels.core.task import share

_PIECE = 128  # vectors of one row in a unit of work, at most

Body = Callable[[Point], None]


def count_of(runs: Sequence[Run]) -> Size:
    return product(run.size for run in runs)


def lanes_for(size: Size, most: int) -> int:
    """A power of two: no more lanes than an axis needs, if it is known to be short."""
    lanes = most
    while lanes > 2 and at_most(size, lanes // 2):
        lanes //= 2
    return lanes


@contextmanager
def stretches(
    first: Val, stop: Val, size: Size, most: Size | None = None
) -> Iterator[tuple[Val, Val, Val]]:
    """A loop over a range that crosses lines of `size`: each line's number, and the range in it.

    This divides once for each line, instead of once for each position. No range exceeds `most`.
    """
    position = Var(first)
    with repeat_while(lambda: position < stop):
        start = position % size
        count = minimum(stop - position, size - start)
        count = count if most is None else minimum(count, most)
        yield position // size, start, start + count
        position.set(position + count)


def sweep(
    runs: Sequence[Run],
    lanes: int,
    cost: Size,
    body: Body,
    piece: int = _PIECE,
    before_row: Body = lambda _: None,
) -> None:
    """Run `body` on this task's share of `runs`, vectorised along the last. `cost` is per call."""
    if lanes == 1 or not runs:
        with loop(*share(count_of(runs), cycles=count_of(runs) * cost)) as unit:
            body(Point(unravel(unit, runs)))
        return
    *outer, (axis, size) = runs
    pieces, cycles = ceil_div(size, piece * lanes), count_of(outer) * ceil_div(size, lanes) * cost
    *outermost, down = outer or [Run(axis, 1)]
    units = share(count_of(outer) * pieces, cycles=cycles)
    with stretches(*units, down.size * pieces) as (number, first, last):
        plane = Point(unravel(number, outermost))
        with loop(first // pieces, (last - 1) // pieces + 1) as i:
            row = plane.moved({down.axis: i})
            start = maximum(first - i * pieces, 0) * (piece * lanes)
            stop = minimum((last - i * pieces) * (piece * lanes), size)
            before_row(row)
            span = () if pieces == 1 else (start, stop)
            vectors(size, lanes, lambda at, n: body(row.along(axis, at, lanes, n)), *span)


def runs_of(epilogue: Epilogue, axes: Sequence[int]) -> list[Run]:
    if epilogue.group.having(Form.POINT):  # these read the index itself
        return [Run(axis, epilogue.shape[axis]) for axis in axes if epilogue.shape[axis] != 1]
    return merge_axes(epilogue.shape, axes, epilogue.layouts)
