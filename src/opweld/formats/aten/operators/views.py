"""Operators that rearrange, cut, join or copy tensors."""

from collections.abc import Sequence
from typing import Any

from opweld import opset
from opweld.dsl.layout import Layout
from opweld.dtypes import i64
from opweld.formats.aten.table import (
    Out,
    Scalar,
    axes_of,
    need,
    restored,
    tensor,
    translates,
    unwrapped,
    with_axis,
)
from opweld.ir import Shape, Size, Value, count_axis
from opweld.ir.sizes import at_most, ceil_div, clamp, greatest, least, product
from opweld.limits import MOST_ELEMENTS
from opweld.opset.coordinates import frames
from opweld.opset.indexing import positions, scatter, update_slice
from opweld.opset.shaping import from_start, pad_or_crop, tiled
from opweld.opset.views import chunks, flattened, flipped, moved_axis, pick, swap_axes, with_size
from opweld.passes.target.aliases import view_root


@translates(
    *("alias", "detach", "clone", "lift_fresh", "lift_fresh_copy", "_to_copy", "expand"),
    *("prims.clone", "prims.convert_element_type", "prims.view_of", "prims.copy_strided"),
)
def same_values(out: Out, x: Value, *_: Any, **__: Any) -> Value:
    return x


@translates("copy")
def copy(out: Out, x: Value, source: Scalar, non_blocking: bool = False) -> Value:
    return tensor(source, out.dtype)


@translates(
    *("view.default", "_unsafe_view", "_reshape_alias", "unsqueeze"),
    *("prims.reshape", "prims.squeeze", "prims.split_dim", "prims.collapse_view", "prims.collapse"),
)
def reshape(out: Out, x: Value, *_: Any) -> Value:
    return opset.reshape(x, shape=out.shape)


@translates("squeeze")
def squeeze(out: Out, x: Value, dims: int | Sequence[int] | None = None) -> Value:
    for axis in () if dims == [] else axes_of(x, dims):
        if (size := x.shape[axis]) != 1:
            out.assume(greatest(size - 2, -size), "an axis that is squeezed does not have size 1")
    return opset.reshape(x, shape=out.shape)


@translates("prims.broadcast_in_dim")
def broadcast_in_dim(out: Out, x: Value, shape: Shape, kept: Sequence[int]) -> Value:
    return opset.unsqueeze(x, (axis for axis in range(len(shape)) if axis not in kept))


@translates("permute", "prims.transpose")
def permute(out: Out, x: Value, dims: Sequence[int]) -> Value:
    return opset.transpose(x, perm=tuple(count_axis(dim, x.rank) for dim in dims))


@translates("transpose.int", "t")
def transpose(out: Out, x: Value, first: int = 0, second: int = -1) -> Value:
    return swap_axes(x, first, second) if x.rank else x


def _start(start: Size | None, size: Size) -> Size:
    return clamp(from_start(start or 0, size), 0, size)


def _count(start: Size | None, end: Size | None, step: Size, size: Size) -> Size:
    is_open = end is None or at_most(MOST_ELEMENTS, end)
    stop = size if is_open else _start(end, size)
    return ceil_div(greatest(stop - _start(start, size), 0), step)


def _assume_count(out: Out, traced: Size, count: Size) -> None:
    out.assume(least(count - traced, traced - count), "a slice is not cut short")


@translates("slice.Tensor")
def slice_(
    out: Out, x: Value, dim: int = 0, start: Size | None = None, end: Any = None, step: Size = 1
) -> Value:
    need(isinstance(step, int), "its step varies")
    assert isinstance(step, int)
    size, step = x.shape[dim], min(step, MOST_ELEMENTS)
    count = _count(start, end, step, size)
    if not out.node.meta.get("unbacked_bindings"):
        _assume_count(out, out.shape[dim], count)
        count = out.shape[dim]
    return opset.narrow(x, axis=dim, start=_start(start, size), count=count, step=step)


@translates("select.int")
def select(out: Out, x: Value, dim: int, index: Size) -> Value:
    return pick(x, dim, from_start(index, x.shape[dim]))


@translates("split.Tensor", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes")
def split(out: Out, x: Value, _: Any, dim: int = 0) -> list[Value]:
    shapes = (out.translator.sizes.shape(example.shape) for example in out.node.meta["val"])
    return chunks(x, dim, (shape[dim] for shape in shapes))


@translates("unbind.int")
def unbind(out: Out, x: Value, dim: int = 0) -> list[Value]:
    return [select(out, x, dim, i) for i in range(len(out.node.meta["val"]))]


@translates("flip", "prims.rev")
def flip(out: Out, x: Value, dims: Sequence[int]) -> Value:
    for axis in axes_of(x, dims) if dims else ():
        x = flipped(x, axis)
    return x


@translates("cat", "prims.cat")
def cat(out: Out, pieces: Sequence[Value], dim: int = 0) -> Value:
    kept = [tensor(x, out.dtype) for x in pieces if product(x.shape) != 0]
    return opset.concat(*kept, axis=dim)


@translates("repeat")
def repeat(out: Out, x: Value, repeats: Sequence[Size]) -> Value:
    return opset.reshape(tiled(x, repeats), shape=out.shape)


@translates("constant_pad_nd")
def constant_pad(out: Out, x: Value, widths: Sequence[Size], value: Scalar = 0) -> Value:
    none = (0,) * (x.rank - len(widths) // 2)
    before, after = (none + tuple(widths[side::2][::-1]) for side in (0, 1))
    for size, first, last in zip(x.shape, before, after, strict=True):
        out.assume(
            size + least(first, 0) + least(last, 0), "padding cuts off no more than there is"
        )
    return opset.reshape(pad_or_crop(x, unwrapped(value, x.dtype), before, after), shape=out.shape)


@translates("slice_scatter")
def slice_scatter(
    out: Out,
    x: Value,
    source: Value,
    dim: int = 0,
    start: Size | None = None,
    end: Any = None,
    step: Size = 1,
) -> Value:
    source, first = tensor(source, x.dtype), _start(start, x.shape[dim])
    _assume_count(out, source.shape[dim], _count(start, end, step, x.shape[dim]))
    if source.shape[dim] == x.shape[dim]:
        return source
    if not isinstance(step, int):
        index = positions(source.shape, dim) * tensor(step, i64) + tensor(first, i64)
        return scatter(x, index, source, axis=dim)
    return update_slice(x, source, axis=dim, start=first, step=min(step, MOST_ELEMENTS))


@translates("select_scatter")
def select_scatter(out: Out, x: Value, source: Value, dim: int, index: Size) -> Value:
    one = opset.reshape(source, shape=with_size(x.shape, count_axis(dim, x.rank), 1))
    return slice_scatter(out, x, one, dim, from_start(index, x.shape[dim]))


def _places(sizes: Sequence[Size], strides: Sequence[Size], offset: Size) -> Value:
    total = tensor(offset, i64)
    for axis, stride in enumerate(strides):
        total = total + positions(tuple(sizes), axis) * tensor(stride, i64)
    return total


def _memory_order(out: Out, x: Value, offset: Size | None) -> tuple[list[int], Size]:
    """The order of the axes in PyTorch's memory for `x`, which must be all of that memory."""
    example, sizes = out.argument(0), out.translator.sizes
    order, strides = list(example.dim_order()), sizes.shape(example.stride())
    start, stored = sizes.shape([example.storage_offset(), example.untyped_storage().nbytes()])
    dense = Layout(x.shape, strides).is_dense(order)
    need(
        dense and start == 0 and stored == product(x.shape) * x.dtype.bytes,
        "it reads around a view",
    )
    need(offset is None or view_root(x).producer, "an input's own offset may vary")
    return order, offset or 0


def _flat(x: Value, order: Sequence[int]) -> Value:
    return flattened(opset.transpose(x, perm=tuple(order)))


@translates("as_strided", "prims.as_strided")
def as_strided(
    out: Out, x: Value, sizes: Shape, strides: Shape, offset: Size | None = None
) -> Value:
    order, start = _memory_order(out, x, offset)
    return opset.gather(_flat(x, order), _places(sizes, strides, start), axis=0)


@translates("as_strided_scatter", "prims.as_strided_scatter")
def as_strided_scatter(
    out: Out, x: Value, source: Value, sizes: Shape, strides: Shape, offset: Size | None = None
) -> Value:
    order, start = _memory_order(out, x, offset)
    places, updates = (
        _flat(each, range(source.rank))
        for each in (_places(sizes, strides, start), tensor(source, x.dtype))
    )
    flat = scatter(_flat(x, order), places, updates, axis=0)
    return restored(flat, x.shape, order)


def _diagonal(x: Value, offset: int, dims: Sequence[int]) -> tuple[Value, list[int], Size]:
    """`x` with the two axes flattened at its end, the order that does it, and the first place."""
    first, second = (count_axis(dim, x.rank) for dim in dims)
    order = [*(axis for axis in range(x.rank) if axis not in (first, second)), first, second]
    *others, rows, columns = (moved := opset.transpose(x, perm=tuple(order))).shape
    start = offset if offset >= 0 else -offset * columns
    return opset.reshape(moved, shape=(*others, rows * columns)), order, start


@translates("diagonal")
def diagonal(out: Out, x: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    flat, _, start = _diagonal(x, offset, (dim1, dim2))
    return opset.gather(flat, _places(out.shape[-1:], [x.shape[dim2] + 1], start), axis=-1)


@translates("diagonal_scatter")
def diagonal_scatter(
    out: Out, x: Value, source: Value, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Value:
    flat, order, start = _diagonal(x, offset, (dim1, dim2))
    places = positions(source.shape, -1) * tensor(x.shape[dim2] + 1, i64) + tensor(start, i64)
    flat = scatter(flat, places, tensor(source, x.dtype), axis=-1)
    return restored(flat, x.shape, order)


@translates("unfold")
def unfold(out: Out, x: Value, dim: int, size: Size, step: Size) -> Value:
    x, axis = with_axis(x, dim)
    return moved_axis(frames(x, axis, size, step), axis + 1, -1)
