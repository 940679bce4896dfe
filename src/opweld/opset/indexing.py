"""Operations that move elements without changing them."""

from typing import Any

import numpy as np

from opweld.dtypes import Array, boolean, i32, i64
from opweld.errors import Error, Status
from opweld.ir import Shape, Size, TensorType, Trait, Value, check, primitive
from opweld.ir.requirements import require, require_equal
from opweld.ir.sizes import greatest
from opweld.opset.elementwise import as_dtype, cast, common_dtype
from opweld.opset.reductions import reduce_sum
from opweld.opset.sources import size_of
from opweld.opset.views import reshape, with_size

INDEX_OUT_OF_RANGE = "index {} is out of range for size {}"


def _gather(x: Array, indices: Array, *, axis: int) -> Any:
    size = x.shape[axis]
    for index in indices[(indices < -size) | (indices >= size)]:
        raise Error(INDEX_OUT_OF_RANGE.format(index, size), Status.RUNTIME_FAULT)
    return x.take(indices.astype(np.int64), axis)


@primitive(_gather, Trait.MAY_FAULT)
def gather(x: Value, indices: Value, *, axis: int) -> TensorType:
    """Slices of `x` along an axis. Negative indices count from its end."""
    common_dtype(indices, among=frozenset({i32, i64}))
    return TensorType(x.dtype, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@primitive(lambda *pieces, axis: np.concatenate(pieces, axis))
def concat(first: Value, *others: Value, axis: int) -> TensorType:
    shape = list(first.shape)
    for piece in others:
        check(piece.rank == first.rank, f"ranks differ, {first.rank} and {piece.rank}")
        for i, size in enumerate(piece.shape):
            if i == axis:
                shape[i] += size
            else:
                require_equal(shape[i], size, f"sizes differ on axis {i}, {{}} and {{}}")
                shape[i] = size if isinstance(size, int) else shape[i]
    return TensorType(common_dtype(first, *others), tuple(shape))


def _pad(x: Array, fill: Array, *, before: Any, after: Any, mode: Any) -> Any:
    options: dict[str, Any] = {"constant_values": fill} if mode == "constant" else {}
    return np.pad(x, list(zip(before, after, strict=True)), mode, **options) if x.ndim else x


@primitive(_pad)
def pad(
    x: Value, fill: Value, *, before: Shape, after: Shape, mode: str = "constant"
) -> TensorType:
    """Widens each axis, as `numpy.pad` does. Only the mode "constant" reads `fill`."""
    check(mode in ("constant", "reflect", "edge", "wrap"), f"there is no mode {mode!r}")
    check(len(before) == len(after) == x.rank, f"needs widths for {x.rank} axes")
    check(fill.rank == 0, "the fill value must be a scalar")
    shape = x.shape
    for axis, (size, low, high) in enumerate(zip(x.shape, before, after, strict=True)):
        for width in (low, high):
            require(width, "the width {} is negative", width)
        if mode != "constant":
            require(greatest(size - 1, -low - high), f"an empty axis has nothing to {mode}")
        shape = with_size(shape, axis, low + size + high)
    return TensorType(common_dtype(x, fill), shape)


def _true_indices(mask: Array, *, count: int) -> Array:
    found = np.argwhere(mask)[:count].T
    return np.pad(found, [(0, 0), (0, count - found.shape[1])])


@primitive(_true_indices)
def true_indices(mask: Value, *, count: Size) -> TensorType:
    """The coordinates of the first `count` true elements, a column each, then zeros."""
    common_dtype(mask, among=frozenset({boolean}))
    require(count, "the count {} is negative", count)
    return TensorType(i64, (mask.rank, count))


def nonzero(x: Value) -> Value:
    """The coordinates of every element that is not zero. Their count is a fresh symbol."""
    mask = as_dtype(x, boolean)
    total = reduce_sum(cast(mask, to=i64), axes=tuple(range(x.rank)))
    return true_indices(mask, count=size_of(reshape(total, shape=()), signed=False))
