"""Operators that make, reshape, split and join tensors."""

from collections.abc import Sequence
from typing import Literal

from opweld import opset
from opweld.dtypes import DType, f64, i32, i64
from opweld.formats.common.reshape_zeros import copied_for_zeros
from opweld.formats.common.specialiser import decided
from opweld.formats.paddle.table import (
    Blank,
    Integers,
    Item,
    Number,
    axis_in,
    scalar,
    size_in,
    sizes_in,
    static,
    tensor,
    translates,
)
from opweld.ir import Size, Value, check, count_axis
from opweld.ir.sizes import at_most, product
from opweld.limits import MOST_UNROLLED
from opweld.opset import as_dtype, broadcast_to, libm, reshape, tensor_of
from opweld.opset.coordinates import triangle
from opweld.opset.indexing import stack
from opweld.opset.shaping import arithmetic_range, is_negative, reshaped, tiled
from opweld.opset.views import as_matrix, flattened, flipped, pick, split_into, with_size


@translates("unset")
def unset() -> Blank:
    return Blank.UNSET


@translates("assign", "assign_out", "share_data")
def assign(x: Item, overwritten: Item | None = None) -> Item:
    return x


@translates("combine")
def combine(*tensors: Value) -> list[Value]:
    return list(tensors)


@translates("separate")
def separate(tensors: list[Value]) -> tuple[Value, ...]:
    return tuple(tensors)


@translates("select")
def select(tensors: list[Value], *, index: int) -> Value:
    check(0 <= index < len(tensors), f"there is no tensor {index} among {len(tensors)}")
    return tensors[index]


@translates("full_with_tensor")
def fill(value: Number, shape: Integers, *, dtype: DType) -> Value:
    return broadcast_to(scalar(value, dtype), shape=tuple(sizes_in(shape)))


@translates("full")
def full(*, shape: list[int], value: float, dtype: DType) -> Value:
    return fill(value, shape, dtype=dtype)


@translates("full_like")
def full_like(x: Value, value: Number, *, dtype: DType | None = None) -> Value:
    return broadcast_to(scalar(value, dtype or x.dtype), shape=x.shape)


@translates("full_batch_size_like")
def full_batch(
    x: Value,
    *,
    shape: list[int],
    value: float,
    dtype: DType,
    input_dim_idx: int = 0,
    output_dim_idx: int = 0,
) -> Value:
    batch, axis = x.shape[count_axis(input_dim_idx, x.rank)], count_axis(output_dim_idx, len(shape))
    return broadcast_to(tensor(value, dtype), shape=with_size(tuple(shape), axis, batch))


@translates("full_int_array")
def full_vector(*, value: list[int], dtype: DType) -> Value:
    return tensor(value, dtype)


@translates("assign_value")
def assign_value(
    overwritten: Item | None = None, *, shape: list[int], dtype: DType, values: list[float]
) -> Value:
    return reshape(tensor(values, dtype), shape=tuple(shape))


@translates("arange")
def arange(start: Value, end: Value, step: Value, *, dtype: DType | None = None) -> Value:
    return as_dtype(arithmetic_range(start, end, step), dtype or start.dtype)


@translates("linspace")
def linspace(start: Value, stop: Value, count: Integers, *, dtype: DType) -> Value:
    first, last, size = scalar(start, f64), scalar(stop, f64), size_in(count)
    along = as_dtype(opset.iota(count=size), f64) / opset.maximum(tensor_of(size - 1, f64), 1)
    return as_dtype(first + (last - first) * along, dtype)


@translates("shape64")
def shape_of(x: Value) -> Value:
    return tensor_of(x.shape)


@translates("shape")
def short_shape_of(x: Value) -> Value:
    return tensor_of(x.shape, i32)


@translates("numel")
def element_count(x: Value) -> Value:
    return tensor_of(product(x.shape))


@translates("reshape")
def reshape_to(x: Value, shape: Integers) -> Value:
    sizes = sizes_in(shape)
    return reshaped(x, sizes, copied_for_zeros(x, sizes, unless_empty=True))


@translates("flatten")
def flatten(x: Value, *, start_axis: int, stop_axis: int) -> Value:
    first, last = axis_in(start_axis, x.rank), axis_in(stop_axis, x.rank) + 1
    check(first < last, "its axes are out of order")
    return reshape(x, shape=(*x.shape[:first], product(x.shape[first:last]), *x.shape[last:]))


@translates("flatten2")
def flatten_at(x: Value, *, axis: int = 1) -> Value:
    check(0 <= axis <= x.rank, f"axis {axis} is out of range for rank {x.rank}")
    return as_matrix(x, axis)


@translates("squeeze")
def squeeze(x: Value, axes: Integers) -> Value:
    """A named axis stays if its size is known not to be 1. With none named, the call decides."""
    if named := [axis_in(axis, x.rank) for axis in static(axes, "the axes") if x.rank]:
        kept = [axis for axis in named if x.shape[axis] == 0 or at_most(2, x.shape[axis])]
        return opset.squeeze(x, set(named) - set(kept))
    ones = decided(opset.equal(tensor_of(x.shape), 1), "the axes of size 1")
    return opset.squeeze(x, [axis for axis in range(x.rank) if ones[axis]])


@translates("unsqueeze")
def unsqueeze(x: Value, axes: Integers) -> Value:
    """Each axis counts in the result of those before it."""
    shape = list(x.shape)
    for axis in static(axes, "the axes"):
        shape.insert(count_axis(axis, len(shape) + 1), 1)
    return reshape(x, shape=tuple(shape))


@translates("transpose")
def transpose(x: Value, *, perm: list[int]) -> Value:
    return opset.transpose(x, perm=tuple(count_axis(axis, x.rank) for axis in perm))


@translates("flip")
def flip(x: Value, *, axis: list[int]) -> Value:
    for each in {count_axis(each, x.rank) for each in axis}:
        x = flipped(x, each)
    return x


@translates("roll")
def roll(x: Value, shifts: Integers, *, axis: list[int]) -> Value:
    y, axes, amounts = x if axis else flattened(x), axis or [0], sizes_in(shifts)
    check(len(amounts) == len(axes), "needs a shift for each axis")
    for each, shift in zip(axes, amounts, strict=True):
        size = y.shape[count_axis(each, y.rank)]
        places = libm.fmod(opset.iota(count=size) - tensor_of(shift), tensor_of(size))
        y = opset.gather(y, places, axis=each)
    return reshape(y, shape=x.shape)


@translates("expand")
def expand(x: Value, shape: Integers) -> Value:
    """-1 keeps a size."""
    sizes = sizes_in(shape)
    check(len(sizes) >= x.rank, f"rank {x.rank} cannot expand to rank {len(sizes)}")
    pairs = zip(sizes, (-1,) * (len(sizes) - x.rank) + x.shape, strict=True)
    return broadcast_to(x, shape=tuple(n + is_negative(n) * (own + 1) for n, own in pairs))


@translates("expand_as")
def expand_as(x: Value, like: Value | None = None, *, target_shape: list[int]) -> Value:
    return broadcast_to(x, shape=like.shape) if like else expand(x, target_shape)


@translates("tile")
def tile(x: Value, repeats: Integers) -> Value:
    return tiled(x, sizes_in(repeats))


@translates("meshgrid")
def meshgrid(vectors: list[Value]) -> list[Value]:
    shape, ones = tuple(product(x.shape) for x in vectors), (1,) * len(vectors)
    return [
        broadcast_to(reshape(x, shape=with_size(ones, axis, shape[axis])), shape=shape)
        for axis, x in enumerate(vectors)
    ]


@translates("concat")
def concat(pieces: list[Value], axis: Integers) -> Value:
    check(pieces, "has nothing to join")
    return opset.concat(*pieces, axis=axis_in(axis, pieces[0].rank))


@translates("stack")
def stack_up(pieces: list[Value], *, axis: int = 0) -> Value:
    check(pieces, "has nothing to join")
    return stack(pieces, axis)


@translates("split_with_num")
def split_evenly(x: Value, axis: Integers, *, num: int) -> list[Value]:
    check(x.rank and 0 < num <= MOST_UNROLLED, f"cannot split {x.type} into {num} pieces")
    along = axis_in(axis, x.rank)
    return split_into(x, along, [x.shape[along] // num] * num)


@translates("split")
def split(x: Value, sections: Integers, axis: Integers, *, num: int = 0) -> list[Value]:
    """-1 takes what is left."""
    if num or not x.rank:
        return split_evenly(x, axis, num=num)
    along, counts = axis_in(axis, x.rank), sizes_in(sections)
    left = x.shape[along] - sum(counts)
    return split_into(x, along, [count + is_negative(count) * left for count in counts])


@translates("unbind", "unstack")
def unstack(x: Value, *, axis: int = 0, num: int = 0) -> list[Value]:
    count = num if num > 0 else x.shape[count_axis(axis, x.rank)]
    check(isinstance(count, int), "needs an axis of a known size")
    assert isinstance(count, int)
    x = reshape(x, shape=with_size(x.shape, count_axis(axis, x.rank), count))
    return [pick(piece, axis, 0) for piece in split_evenly(x, axis, num=count)]


def _padded(x: Value, widths: Sequence[Size], fill: Number, mode: str) -> Value:
    before, after = tuple(widths[::2]), tuple(widths[1::2])
    return opset.pad(x, scalar(fill, x.dtype), before=before, after=after, mode=mode)


@translates("pad")
def pad(x: Value, pad_value: Number, *, paddings: list[int]) -> Value:
    return _padded(x, paddings, pad_value, "constant")


@translates("pad3d")
def pad_volume(
    x: Value,
    paddings: Integers,
    *,
    mode: Literal["constant", "reflect", "replicate", "circular"] = "constant",
    pad_value: float = 0,
    data_format: Literal["NCDHW", "NDHWC"] = "NCDHW",
) -> Value:
    """The widths start from the last spatial axis."""
    given = sizes_in(paddings)
    space = [*given[4:], *given[2:4], *given[:2]]
    widths = [0, 0, 0, 0, *space] if data_format == "NCDHW" else [0, 0, *space, 0, 0]
    return _padded(x, widths, pad_value, {"replicate": "edge", "circular": "wrap"}.get(mode, mode))


@translates("tril")
def lower_triangle(x: Value, *, diagonal: int = 0, lower: bool = True) -> Value:
    return triangle(x, tensor(diagonal, i64), upper=not lower)


@translates("triu")
def upper_triangle(x: Value, *, diagonal: int = 0) -> Value:
    return lower_triangle(x, diagonal=diagonal, lower=False)
