"""Operators that make, reshape, slice and join tensors."""

from collections.abc import Sequence

import numpy as np

from opweld import opset
from opweld.dtypes import Array, f32, i64
from opweld.formats.common.reshape_zeros import copied_for_zeros
from opweld.formats.common.size_operands import Integers, sizes_in, static
from opweld.formats.common.specialiser import decided
from opweld.formats.onnx.table import Node, translates
from opweld.ir import Size, Value, check, count_axis
from opweld.ir.sizes import broadcast, ceil_div, clamp, greatest, least, product
from opweld.opset import literal, reshape, tensor_of
from opweld.opset.indexing import wide_concat
from opweld.opset.shaping import arithmetic_range, pad_or_crop, reshaped, sliced, tiled
from opweld.opset.sources import shortened
from opweld.opset.views import as_matrix, split_into


@translates("Constant")
def constant(
    *,
    value: Array | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
    sparse_value: Array | None = None,
) -> Value:
    for numbers, dtype in (
        (value_float, f32),
        (value_floats, f32),
        (value_int, i64),
        (value_ints, i64),
    ):
        if numbers is not None:
            return literal(numbers, dtype)
    value = sparse_value if value is None else value
    check(value is not None, "has no value")
    return opset.constant(value=np.asarray(value))


@translates("ConstantOfShape")
def constant_of_shape(shape: Value, *, value: Array | None = None) -> Value:
    fill = literal(0, f32) if value is None else reshape(opset.constant(value=value), shape=())
    return opset.broadcast_to(fill, shape=tuple(sizes_in(shape)))


@translates("Range")
def arange(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    return arithmetic_range(start, limit, delta)


@translates("Shape")
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return tensor_of(x.shape[start:end])


@translates("Size")
def element_count(x: Value) -> Value:
    return tensor_of(product(x.shape))


@translates("Reshape")
def reshape_to(x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    sizes = sizes_in(shape)
    return reshaped(x, sizes, () if allowzero else copied_for_zeros(x, sizes))


@translates("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    check(abs(axis) <= x.rank, f"axis {axis} is out of range for rank {x.rank}")
    return as_matrix(x, axis)


@translates("Squeeze")
def squeeze(x: Value, axes: Integers | None = None) -> Value:
    """An empty list is as good as none, as in TensorFlow, Paddle and ONNX Runtime."""
    if axes is not None and (named := static(axes, "the axes")):
        return opset.squeeze(x, named)
    is_one = decided(opset.equal(tensor_of(x.shape), 1), "the axes of size 1")
    return opset.squeeze(x, np.flatnonzero(is_one).tolist())


@translates("Unsqueeze")
def unsqueeze(x: Value, axes: Integers) -> Value:
    return opset.unsqueeze(x, static(axes, "the axes"))


@translates("Transpose")
def transpose(x: Value, *, perm: Sequence[int] | None = None) -> Value:
    return opset.transpose(x, perm=tuple(reversed(range(x.rank)) if perm is None else perm))


@translates("Expand")
def expand(x: Value, shape: Value) -> Value:
    sizes = tuple(sizes_in(shape))
    rank = max(x.rank, len(sizes))
    own, asked = ((1,) * (rank - len(each)) + each for each in (x.shape, sizes))
    return opset.broadcast_to(x, shape=tuple(map(shortened, map(_expanded, own, asked))))


def _expanded(own: Size, asked: Size) -> Size:
    """`asked`, unless that is 1. Where they clash, `broadcast_to` then sees it."""
    if own == 1 or asked == 1 or own == asked:
        return broadcast(own, asked)
    return asked + (1 - least(greatest(asked - 1, 1 - asked), 1)) * (own - 1)


@translates("Slice")
def slice_of(
    x: Value,
    starts: Integers,
    ends: Integers,
    axes: Integers | None = None,
    steps: Integers | None = None,
) -> Value:
    firsts, stops = sizes_in(starts), sizes_in(ends)
    along = range(len(firsts)) if axes is None else static(axes, "the axes")
    strides = [1] * len(firsts) if steps is None else static(steps, "the steps")
    check(len(firsts) == len(stops) == len(along) == len(strides), "its lists differ in length")
    for axis, start, end, step in zip(along, firsts, stops, strides, strict=True):
        x = sliced(x, axis, start, _backward_end(end) if step < 0 else end, step)
    return x


def _backward_end(end: Size) -> Size:
    """tf2onnx writes INT_MAX for "to the end" in either direction, and ONNX Runtime reads it so."""
    if not isinstance(end, int) and not any(symbol.signed for symbol in end.symbols):
        return end  # it comes from shapes

    def is_over(number: int) -> Size:
        return clamp(greatest(end, 0) - number, 0, 1)

    is_open = is_over(2**31 - 2) - is_over(2**31 - 1) + is_over(2**63 - 2)
    return least(end, 2**60 - is_open * 2**61)


@translates("Split")
def split_up(
    x: Value, split: Integers | None = None, *, axis: int = 0, num_outputs: int = 0, node: Node
) -> list[Value]:
    size, parts = x.shape[count_axis(axis, x.rank)], len(node.outputs)
    counts = [] if split is None else sizes_in(split)
    if not counts:
        each = ceil_div(size, parts)
        counts = [each] * (parts - 1) + [size - each * (parts - 1)]
    check(len(counts) == parts, f"{len(counts)} sizes are given for {parts} outputs")
    return split_into(x, axis, counts)


@translates("Concat")
def concat(first: Value, *others: Value, axis: int) -> Value:
    """A piece that adds nothing may have any sizes: exporters start a cache from [0, 0]."""
    axis, pieces = count_axis(axis, first.rank), (first, *others)
    is_alike = all((x.rank, x.dtype) == (first.rank, first.dtype) for x in others)
    kept = [x for x in pieces if not is_alike or x.shape[axis] != 0]
    return wide_concat(kept or pieces, axis)


@translates("Tile")
def tile(x: Value, repeats: Value) -> Value:
    return tiled(x, sizes_in(reshape(repeats, shape=(x.rank,))))


@translates("Pad")
def pad(
    x: Value,
    pads: Integers,
    value: Value | float | None = None,
    axes: Value | None = None,
    *,
    mode: str = "constant",
) -> Value:
    widths = sizes_in(pads)
    along = range(x.rank) if axes is None else static(axes, "the axes")
    check(len(widths) == 2 * len(along), f"{len(widths)} widths are given for {len(along)} axes")
    before: list[Size] = [0] * x.rank
    after: list[Size] = [0] * x.rank
    for axis, low, high in zip(along, widths, widths[len(along) :], strict=False):
        axis = count_axis(axis, x.rank)
        before[axis], after[axis] = low, high
    fill = reshape(value, shape=()) if isinstance(value, Value) else literal(value or 0, x.dtype)
    return pad_or_crop(x, fill, before, after, mode)
