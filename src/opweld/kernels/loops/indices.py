"""Kernels that check indices, and find them."""

from collections.abc import Mapping

from opweld import opset
from opweld.dsl.control import each_lane, repeat_while, when
from opweld.dsl.function import target
from opweld.dsl.layout import Run
from opweld.dsl.values import Int, Val, Var, val, where
from opweld.dsl.view import Point, View
from opweld.dtypes import boolean, i64
from opweld.ir.sizes import Size
from opweld.kernels.core.formats import Format
from opweld.kernels.core.group import Epilogue
from opweld.kernels.core.registry import ANY_DTYPE, Form, Takes, kernel
from opweld.kernels.core.task import fault_if
from opweld.kernels.loops.lines import walk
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


@kernel(
    opset.true_indices,
    Form.WHOLE,
    dtypes=[i64],
    inputs=[Takes(dtype=boolean)],
    output=Takes(Format.ND),
)
def true_indices(out: Epilogue, mask: View, *, count: Size) -> None:
    runs = [Run(axis, size) for axis, size in enumerate(mask.shape) if size != 1]
    found, lanes = Var(0), 2 * target().tiling.lanes(boolean)

    def append(index: Mapping[int, Int]) -> None:
        with when(found < count):
            for axis in range(mask.rank):
                out.view.store(Point({0: axis, 1: found}), val(index.get(axis, 0)))
        found.set(found + 1)

    def search(point: Point) -> None:
        with each_lane(mask.load(point) & point.mask) as lane:
            append({**point.index, **{axis: point[axis] + lane for axis, _ in runs[-1:]}})

    walk(runs, lanes, search)
    with repeat_while(lambda: found < count):
        append({})
