"""Walking the lines of a tensor along one axis."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from opweld.dsl.control import loop, vectors, when
from opweld.dsl.function import target
from opweld.dsl.layout import Run, merge_axes
from opweld.dsl.memory import CACHE_LINE
from opweld.dsl.values import Int, Val, clamp, maximum, minimum
from opweld.dsl.view import Point, View, unravel
from opweld.dtypes import DType
from opweld.ir.sizes import Size, ceil_div
from opweld.kernels.core.task import share, threads
from opweld.kernels.loops.nest import Body, count_of

WIDEST_STRIP = 1024  # lines
_ORIGIN = Point()


class Strip(NamedTuple):
    """The lines from `start` to `stop` of those that lie side by side along `across`."""

    corner: Point
    across: Run
    start: Val
    stop: Val
    lanes: int

    def each_vector(self, index: Mapping[int, Int], body: Body) -> None:
        """At one place along the lines."""
        row, (axis, width) = self.corner.moved(index), self.across

        def visit(at: Val, count: Int) -> None:
            body(row.along(axis, at, self.lanes, count))

        vectors(width, self.lanes, visit, self.start, self.stop)


def lines_of(axis: int, first: View, *others: View) -> list[Run]:
    """The loops over the other axes, in the memory order of `first`."""
    order = [each for each in first.layout.order if each != axis]
    return merge_axes(first.shape, order, [view.layout for view in (first, *others)])


def is_innermost(axis: int, x: View) -> bool:
    """Whether neighbours along the axis are the nearest in memory."""
    return [each for each in x.layout.order if x.shape[each] != 1][-1:] in ([axis], [])


def each_strip(
    runs: Sequence[Run], dtype: DType, cost: Size, body: Callable[[Strip], None]
) -> None:
    """Share out the lines that `runs` number, as strips of neighbours. `cost` is that of a line.

    Strips are as wide as the threads allow, so that each step along them covers whole rows.
    """
    *outer, (_, width) = runs
    lanes = target().tiling.lanes(dtype)
    grain = max(CACHE_LINE // dtype.bytes, lanes)  # so that two strips share no cache line
    grains, for_threads = ceil_div(width, grain), (threads() - 1) // maximum(count_of(outer), 1) + 1
    strips = clamp(for_threads, ceil_div(width, WIDEST_STRIP), grains)
    with loop(*share(strips * count_of(outer), cycles=count_of(runs) * cost)) as unit:
        edges = ((unit % strips + i) * grains // strips * grain for i in (0, 1))
        start, stop = (minimum(edge, width) for edge in edges)
        body(Strip(Point(unravel(unit // strips, outer)), runs[-1], start, stop, lanes))


def each_point(runs: Sequence[Run], cost: Size, body: Body) -> None:
    """Share out the points of `runs`, which cost too little for a division each."""
    if not runs:
        with loop(*share(1, cycles=cost)):
            body(Point())
        return
    *outer, (axis, size) = runs
    first, stop = share(count_of(runs), cycles=count_of(runs) * cost)
    with when(first < stop), loop(first // size, (stop - 1) // size + 1) as number:
        row, start = Point(unravel(number, outer)), number * size
        with loop(maximum(first - start, 0), minimum(stop - start, size)) as i:
            body(row.moved({axis: i}))


def walk(runs: Sequence[Run], lanes: int, body: Body, start: Point = _ORIGIN) -> None:
    """Like `sweep`, but all in this task."""
    if not runs:
        body(start)
        return
    *outer, (axis, size) = runs
    with loop(count_of(outer)) as position:
        row = start.moved(unravel(position, outer))
        vectors(size, lanes, lambda at, n: body(row.along(axis, at, lanes, n)))
