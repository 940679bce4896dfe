"""Kernels that check indices, read at them, and find them."""

from opweld import opset
from opweld.dsl.control import either, loop, when
from opweld.dsl.layout import Run
from opweld.dsl.values import Val, Var, val, where
from opweld.dsl.view import Point, View, unravel
from opweld.dtypes import STORED, boolean, i64
from opweld.ir import Size
from opweld.ir.sizes import product
from opweld.kernels.core.formats import Format
from opweld.kernels.core.group import Epilogue
from opweld.kernels.core.registry import AGNOSTIC, ANY_DTYPE, Form, Takes, kernel
from opweld.kernels.core.task import fault_if
from opweld.opset import indexing
from opweld.opset.indexing import INDEX_OUT_OF_RANGE


def wrapped_index(index: Val, size: Size, *, wrap: bool = True) -> tuple[Val, Val]:
    """Wrap a negative index, and say whether it is out of range, which also fails the call."""
    index = index.to(i64)
    wrapped = where(index < 0, index + size, index) if wrap else index
    outside = (wrapped < 0) | (wrapped >= size)
    fault_if(outside, INDEX_OUT_OF_RANGE, index, size)
    return wrapped, outside


@kernel(indexing.checked_index, Form.ELEMENT, dtypes=[i64], inputs=[ANY_DTYPE], cost=3)
def checked_index(index: Val, *, size: Size, wrap: bool) -> Val:
    wrapped, outside = wrapped_index(index, size, wrap=wrap)
    return where(outside, 0, wrapped)


@kernel(indexing.gather_elements, Form.POINT, inputs=[AGNOSTIC, ANY_DTYPE], cost=20)
def gather_elements(point: Point, x: View, indices: View, *, axis: int) -> Val:
    def read(point: Point) -> Val:
        wrapped, outside = wrapped_index(indices.load(point), x.shape[axis])
        zero = val(0, x.dtype.computed)
        return either(outside, lambda: zero, lambda: x.load(point.moved({axis: wrapped})))

    return point.lane_by_lane(x.dtype, read)


@kernel(opset.gather, Form.POINT, dtypes=STORED, inputs=[AGNOSTIC, ANY_DTYPE], cost=4)
def gather(point: Point, x: View, indices: View, *, axis: int) -> Val:
    index_axes, size = range(axis, axis + indices.rank), x.shape[axis]
    source_axis = {i: i for i in range(axis)}
    source_axis |= {i - 1 + indices.rank: i for i in range(axis + 1, x.rank)}

    def read(point: Point) -> Val:
        index = indices.load(Point({i - axis: point[i] for i in index_axes}))
        wrapped, outside = wrapped_index(index, size)
        at = {source: point[i] for i, source in source_axis.items()} | {axis: wrapped}
        along = None if point.axis is None else source_axis[point.axis]
        return either(
            outside,
            lambda: val(0, x.dtype.computed, point.lanes),
            lambda: x.load(Point(at, along, point.lanes, point.count)).splat(point.lanes),
        )

    return point.lane_by_lane(x.dtype, read) if point.axis in index_axes else read(point)


@kernel(
    opset.true_indices,
    Form.WHOLE,
    dtypes=[i64],
    inputs=[Takes(dtype=boolean)],
    output=Takes(Format.ND),
)
def true_indices(out: Epilogue, mask: View, *, count: Size) -> None:
    runs = [Run(*each) for each in enumerate(mask.shape)]
    found = Var(0)

    def append(point: Point) -> None:
        for axis in range(mask.rank):
            out.view.store(Point({0: axis, 1: found}), point[axis])
        found.set(found + 1)

    with loop(product(mask.shape)) as position:
        point = Point(unravel(position, runs))
        with when(mask.load(point) & (found < count)):
            append(point)
    with loop(found.get(), count):
        append(Point())
