"""Operators that read or write at indices."""

from functools import partial

from opweld import opset
from opweld.dtypes import boolean, f64, i64, u64
from opweld.formats.common.size_operands import scalar, size_in, static
from opweld.formats.onnx.table import Node, translates
from opweld.formats.onnx.tensors import dtype_of
from opweld.ir import Value, check, count_axis
from opweld.opset import as_dtype, coordinates, libm, literal, reshape, tensor_of, where
from opweld.opset.indexing import checked_index, gather_elements, positions, scatter
from opweld.opset.recurrent import reversed_within
from opweld.opset.views import flattened, pick, with_size


@translates("Gather")
def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return opset.gather(x, indices, axis=axis)


@translates("GatherElements")
def gather_each(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return gather_elements(x, indices, axis=axis)


def _with_static_depth(indices: Value, batch_axes: int = 0) -> Value:
    check(0 <= batch_axes < indices.rank, f"the indices need over {batch_axes} axes")
    depth = static(indices.shape[-1:], "the length of an index")
    return reshape(indices, shape=(*indices.shape[:-1], *depth))


@translates("GatherND")
def gather_slices(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    return coordinates.gather_nd(x, _with_static_depth(indices, batch_dims), batch_dims)


def _scattered(x: Value, indices: Value, updates: Value, axis: int, reduction: str) -> Value:
    if reduction == "none":
        return scatter(x, indices, updates, axis=axis)
    if reduction == "mean":
        wide = f64 if x.dtype.is_float else x.dtype if x.dtype is u64 else i64
        mean = coordinates.scatter_mean(as_dtype(x, wide), indices, as_dtype(updates, wide), axis)
        return as_dtype(mean, x.dtype)
    if x.dtype is boolean:
        numbers = _scattered(as_dtype(x, i64), indices, as_dtype(updates, i64), axis, reduction)
        return as_dtype(numbers, boolean)
    return scatter(x, indices, updates, axis=axis, combine=reduction)


@translates("ScatterElements", "Scatter")
def scatter_each(
    x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    return _scattered(x, indices, reshape(updates, shape=indices.shape), axis, reduction)


@translates("ScatterND")
def scatter_slices(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    return coordinates.scatter_nd(
        x, _with_static_depth(indices), updates, partial(_scattered, reduction=reduction)
    )


@translates("TensorScatter")
def update_cache(
    cache: Value,
    update: Value,
    starts: Value | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Value:
    axis = count_axis(axis, cache.rank)
    check(
        axis and mode in ("linear", "circular"), "needs an axis after the batch, and a known mode"
    )
    place, size = positions(update.shape, axis), cache.shape[axis]
    if starts:
        place += reshape(starts, shape=with_size((1,) * cache.rank, 0, cache.shape[0]))
    place = libm.fmod(place, tensor_of(size)) if mode == "circular" else place
    return scatter(cache, checked_index(place, size=size, wrap=False), update, axis=axis)


translates("NonZero")(opset.nonzero)


@translates("Compress")
def compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    kept = flattened(opset.nonzero(flattened(condition)))
    return opset.gather(flattened(x) if axis is None else x, kept, axis=axis or 0)


@translates("OneHot")
def one_hot(indices: Value, depth: Value, values: Value, *, axis: int = -1, node: Node) -> Value:
    count, index = size_in(as_dtype(depth, i64)), as_dtype(indices, i64)
    if node.opset >= 11:
        index = where(opset.less(index, 0), index + tensor_of(count), index)
    off, on = (pick(reshape(values, shape=(2,)), 0, i) for i in (0, 1))
    return where(coordinates.one_hot(index, count, axis), on, off)


@translates("EyeLike")
def eye_like(x: Value, *, dtype: int = 0, k: int = 0) -> Value:
    ones = opset.equal(
        positions(x.shape, -1), coordinates.diagonal_columns(x.shape, literal(k, i64))
    )
    return as_dtype(ones, dtype_of(dtype) if dtype else x.dtype)


@translates("Trilu")
def triangle(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    return coordinates.triangle(x, scalar(k) if k else literal(0, i64), upper=bool(upper))


@translates("ReverseSequence")
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    check({batch_axis, time_axis} == {0, 1} and x.rank > 1, "time and batch must be axes 0 and 1")
    return reversed_within(x, lengths, time_axis, batch_axis)
