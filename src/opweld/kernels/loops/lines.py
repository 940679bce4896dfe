"""Walking the lines of a tensor along one axis."""

from opweld.dsl.layout import Run, merge_axes
from opweld.dsl.view import View


def lines_of(axis: int, first: View, *others: View) -> list[Run]:
    """The loops over the other axes, in the memory order of `first`."""
    order = [each for each in first.layout.order if each != axis]
    return merge_axes(first.shape, order, [view.layout for view in (first, *others)])


def is_innermost(axis: int, x: View) -> bool:
    """Whether neighbours along the axis are the nearest in memory."""
    return [each for each in x.layout.order if x.shape[each] != 1][-1:] in ([axis], [])
