"""Operators that read or write at indices."""

from opweld import opset
from opweld.dtypes import boolean, f64, i64, u64
from opweld.formats.common.size_operands import scalar, size_in, static
from opweld.formats.onnx.table import Node, translates
from opweld.formats.onnx.tensors import dtype_of
from opweld.ir import Shape, Value, check, count_axis
from opweld.ir.sizes import product
from opweld.opset import as_dtype, literal, rare, reshape, tensor_of, where
from opweld.opset.division import modulo
from opweld.opset.indexing import checked_index, filled, gather_elements, positions, scatter
from opweld.opset.recurrent import reversed_within
from opweld.opset.views import flattened, pick, with_size


@translates("Gather")
def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return opset.gather(x, indices, axis=axis)


@translates("GatherElements")
def gather_each(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return gather_elements(x, indices, axis=axis)


def _as_rows(x: Value, indices: Value, batch_axes: int) -> tuple[Value, Value, Shape]:
    """`x` as a matrix, the row that each tuple of indices names, and the shape of a row."""
    check(0 <= batch_axes < indices.rank, f"the indices need over {batch_axes} axes")
    (depth,) = static(indices.shape[-1:], "the length of an index")
    indexed, points = batch_axes + depth, indices.shape[:-1]
    check(indexed <= x.rank, f"{indexed} axes are indexed in a tensor of rank {x.rank}")
    row = opset.broadcast_to(literal(0, i64), shape=points)
    for axis, size in enumerate(x.shape[:indexed]):
        own = positions(points, axis) if axis < batch_axes else pick(indices, -1, axis - batch_axes)
        place = checked_index(own, size=size)
        row = row * tensor_of(size) + place if axis else opset.broadcast_to(place, shape=points)
    return (
        reshape(x, shape=(product(x.shape[:indexed]), product(x.shape[indexed:]))),
        row,
        x.shape[indexed:],
    )


@translates("GatherND")
def gather_slices(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    matrix, row, rest = _as_rows(x, indices, batch_dims)
    return reshape(opset.gather(matrix, row, axis=0), shape=(*row.shape, *rest))


def _scattered(x: Value, indices: Value, updates: Value, axis: int, reduction: str) -> Value:
    if reduction == "none":
        return scatter(x, indices, updates, axis=axis)
    if reduction == "mean":
        wide = f64 if x.dtype.is_float else x.dtype if x.dtype is u64 else i64
        total, count = (
            scatter(start, indices, terms, axis=axis, combine="add")
            for start, terms in (
                (as_dtype(x, wide), as_dtype(updates, wide)),
                (filled(x.shape, 1, wide), filled(updates.shape, 1, wide)),
            )
        )
        below = literal(0, wide) if x.dtype.is_float else modulo(total, count)
        return as_dtype((total - below) / count, x.dtype)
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
    matrix, row, _ = _as_rows(x, indices, 0)
    rows = reshape(row, shape=(product(row.shape), 1))
    updates = reshape(updates, shape=(rows.shape[0], matrix.shape[1]))
    return reshape(_scattered(matrix, rows, updates, 0, reduction), shape=x.shape)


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
    place = rare.fmod(place, tensor_of(size)) if mode == "circular" else place
    return scatter(cache, checked_index(place, size=size, wrap=False), update, axis=axis)


@translates("NonZero")
def nonzero(x: Value) -> Value:
    return opset.nonzero(x)


@translates("Compress")
def compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    kept = flattened(opset.nonzero(flattened(condition)))
    return opset.gather(flattened(x) if axis is None else x, kept, axis=axis or 0)


@translates("OneHot")
def one_hot(indices: Value, depth: Value, values: Value, *, axis: int = -1, node: Node) -> Value:
    count, index = size_in(as_dtype(depth, i64)), opset.unsqueeze(as_dtype(indices, i64), [axis])
    if node.opset >= 11:
        index = where(opset.less(index, 0), index + tensor_of(count), index)
    shape = with_size(index.shape, count_axis(axis, index.rank), count)
    off, on = (pick(reshape(values, shape=(2,)), 0, i) for i in (0, 1))
    return where(opset.equal(index, positions(shape, axis)), on, off)


def _diagonal_of(x: Value) -> Value:
    """For each element of a matrix, how far it lies above the main diagonal."""
    return positions(x.shape, -1) - positions(x.shape, -2)


@translates("EyeLike")
def eye_like(x: Value, *, dtype: int = 0, k: int = 0) -> Value:
    return as_dtype(opset.equal(_diagonal_of(x), k), dtype_of(dtype) if dtype else x.dtype)


@translates("Trilu")
def triangle(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    edge = scalar(k) if k else literal(0, i64)
    kept = opset.less_equal(*((edge, _diagonal_of(x)) if upper else (_diagonal_of(x), edge)))
    return where(kept, x, literal(0, x.dtype))


@translates("ReverseSequence")
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    check({batch_axis, time_axis} == {0, 1} and x.rank > 1, "time and batch must be axes 0 and 1")
    return reversed_within(x, lengths, time_axis, batch_axis)
