"""Gathering whole slices. Each is found once, and then copied as bits."""

from collections.abc import Sequence
from functools import partial

from opweld.dsl.control import loop, when
from opweld.dsl.function import target
from opweld.dsl.layout import Layout, Run, merge_axes
from opweld.dsl.values import val
from opweld.dsl.view import Point, View, unravel
from opweld.dtypes import boolean
from opweld.ir.sizes import ceil_div, estimate, product
from opweld.kernels.core.formats import Format
from opweld.kernels.core.group import Epilogue
from opweld.kernels.core.registry import AGNOSTIC, ANY_DTYPE, Form, Takes, kernel
from opweld.kernels.loops.copying import as_bits
from opweld.kernels.loops.indices import wrapped_index
from opweld.kernels.loops.lines import each_point, walk
from opweld.kernels.loops.nest import count_of
from opweld.kernels.loops.strides import with_usual_strides
from opweld.opset import coordinates

_WORTH_IT = range(8, 1 << 16)  # elements of a slice. A few longer ones could leave threads idle


@kernel(
    coordinates.gather_slices, Form.WHOLE, inputs=[AGNOSTIC, ANY_DTYPE], output=Takes(Format.ND)
)
def gather_slices(out: Epilogue, x: View, *indices: View) -> None:
    _copy_slices(out.view, x, 0, indices)


def gather_alone(out: Epilogue, x: View, indices: View, *, axis: int) -> bool:
    """It declines unless the slices are innermost in the result."""
    first, size = axis + indices.rank, estimate(product(x.shape[axis + 1 :]))
    order = [each for each in out.view.layout.order if out.shape[each] != 1]
    is_inner = [each >= first for each in order]
    if applies := indices.rank > 0 and size in _WORTH_IT and is_inner == sorted(is_inner):
        _copy_slices(out.view, x, axis, [indices])
    return applies


def _copy_slices(y: View, x: View, first: int, indices: Sequence[View]) -> None:
    """The indices are for the axes of `x` from `first` on. A bad one gives zeros."""
    y, rank = as_bits(y), first + max(each.rank for each in indices)
    shape, lanes = y.shape[rank:], target().tiling.lanes(y.dtype)
    points = [Run(i, y.shape[i]) for i in y.layout.order if i < rank and y.shape[i] != 1]

    def copy_slice(x: View, point: Point) -> None:
        index, strays = {axis: point[axis] for axis in range(first)}, val(False, boolean)
        for axis, each in enumerate(indices, first):
            given = each.broadcast(y.shape[:rank]).load(point)
            index[axis], outside = wrapped_index(given, x.shape[axis])
            strays |= outside
        source = View(x.pointer(index), Layout(shape, x.strides[len(index) :]))
        to = View(y.pointer(point.index), Layout(shape, y.strides[rank:]))
        runs = merge_axes(shape, to.layout.order, [source.layout, to.layout])
        with when(strays, rarely=True), loop(count_of(runs)) as i:
            to.store(Point(unravel(i, runs)), val(0, y.dtype))
        with when(~strays):
            walk(runs, lanes, lambda place: to.store(place, source.load(place)))

    cost = 3 * ceil_div(product(shape), lanes) + 4 * len(indices)
    with_usual_strides(lambda x: each_point(points, cost, partial(copy_slice, x)), as_bits(x))
