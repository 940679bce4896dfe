"""Tensor arrays. Their items must share a shape, so that an array is one stacked tensor."""

from typing import Literal

from opweld import opset
from opweld.dtypes import DType, i64
from opweld.formats.paddle.table import Blank, scalar, size_in, translates
from opweld.ir import Value, check, count_axis
from opweld.ir.sizes import greatest, least
from opweld.opset import narrow, reshape
from opweld.opset.indexing import filled
from opweld.opset.views import moved_axis, provided, with_size

Array = Value | Literal[Blank.EMPTY_ARRAY]


@translates("create_array")
def create(*, dtype: DType | None = None) -> Blank:
    return Blank.EMPTY_ARRAY


@translates("array_length")
def length(array: Array) -> Value:
    return opset.tensor_of(array.shape[:1] if isinstance(array, Value) else [0])


@translates("array_read")
def read(array: Value, index: Value) -> Value:
    return opset.gather(array, scalar(index, i64), axis=0)


@translates("array_write")
def write(array: Array, item: Value, index: Value) -> Value:
    """It replaces an item, or adds one at the end."""
    array = array if isinstance(array, Value) else filled((0, *item.shape), 0, item.dtype)
    check(array.rank == item.rank + 1, "the items of a tensor array must have one rank")
    count, place = array.shape[0], size_in(index)
    for old, new in zip(array.shape[1:], item.shape, strict=True):
        if old != new:
            margin = greatest(-count, least(old - new, new - old))
            array = provided(array, margin=margin, otherwise="the array's items differ in shape")
    array, row = reshape(array, shape=(count, *item.shape)), opset.unsqueeze(item, [0])
    if place == count:
        return opset.concat(array, row, axis=0)
    before = narrow(array, axis=0, start=0, count=place)
    after = narrow(array, axis=0, start=place + 1, count=greatest(count - place - 1, 0))
    return opset.concat(before, row, after, axis=0)


@translates("array_to_tensor")
def joined(array: Value, *, axis: int = 0, use_stack: bool = False) -> Value:
    if use_stack:
        return moved_axis(array, 0, axis)
    axis, (count, *item) = count_axis(axis, array.rank - 1), array.shape
    return reshape(
        moved_axis(array, 0, axis), shape=with_size(tuple(item), axis, count * item[axis])
    )
