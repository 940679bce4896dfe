"""Walking the lines of a tensor along one axis."""

from collections.abc import Callable

from opweld.dsl.layout import Run
from opweld.dsl.view import Point, View
from opweld.ir import Size
from opweld.kernels.loops.nest import sweep


def each_line(x: View, axis: int, lanes: int, cost: Size, body: Callable[[Point], None]) -> None:
    """Run `body` on this task's lines along `axis`, vectorised across them if memory allows."""
    order = [each for each in x.layout.order if x.shape[each] != 1]
    runs = [Run(each, x.shape[each]) for each in order if each != axis]
    sweep(runs, 1 if order[-1:] == [axis] else lanes, x.shape[axis] * cost, body, piece=1)
