"""Matrix products and determinants."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opweld.dtypes import COMPLEX, FLOATS, NUMBERS, Array
from opweld.ir import TensorType, Value, check, composite, primitive
from opweld.ir.requirements import broadcast_shapes, require_equal
from opweld.opset.elementwise import common_dtype
from opweld.opset.views import reshape, squeeze, unsqueeze


def _matmul(a: Array, b: Array) -> Any:
    return a.astype(np.float64) @ b if a.dtype.kind == "f" else a @ b


@primitive(_matmul)
def matmul(a: Value, b: Value) -> TensorType:
    """[..., m, k] times [..., k, n]. The leading axes broadcast."""
    check(min(a.rank, b.rank) >= 2, "both operands need at least two axes")
    require_equal(a.shape[-1], b.shape[-2], "inner sizes differ, {} and {}")
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return TensorType(common_dtype(a, b, among=NUMBERS), (*batch, a.shape[-2], b.shape[-1]))


def _mv(a: Array, x: Array) -> Any:
    return a.astype(np.result_type(a, np.float64)) @ x


@primitive(_mv)
def mv(a: Value, x: Value) -> TensorType:
    """A matrix times a vector."""
    check((a.rank, x.rank) == (2, 1), f"needs ranks 2 and 1, not {a.rank} and {x.rank}")
    require_equal(a.shape[1], x.shape[0], "the matrix has {} columns, the vector has length {}")
    return TensorType(common_dtype(a, x, among=FLOATS | COMPLEX), a.shape[:1])


@primitive(lambda x: np.linalg.det(x.astype(np.float64)))
def determinant(x: Value) -> TensorType:
    """Of each matrix in the last two axes."""
    check(x.rank >= 2, f"a tensor of rank {x.rank} is not a matrix")
    require_equal(x.shape[-2], x.shape[-1], "a matrix of {} rows and {} columns is not square")
    return TensorType(common_dtype(x, among=FLOATS), x.shape[:-2])


@composite
def linear(x: Value, w: Value, b: Value) -> Value:
    """`x @ w + b`, for one matrix `w` and one element of `b` per column."""
    check((w.rank, b.rank) == (2, 1), "needs a matrix and a vector")
    return matmul(x, w) + reshape(b, shape=w.shape[1:])


def with_vectors(multiply: Callable[[Value, Value], Value], a: Value, b: Value) -> Value:
    """A vector is a row on the left and a column on the right, and the result loses that axis."""
    left = unsqueeze(a, [0]) if a.rank == 1 else a
    right = unsqueeze(b, [1]) if b.rank == 1 else b
    dropped = [-2] * (a.rank == 1) + [-1] * (b.rank == 1)
    return squeeze(multiply(left, right), dropped) if dropped else multiply(left, right)


COARSE_STEPS = 2.0**12
DEAD_WEIGHT = 2.0**-100  # weight decay takes an unused filter below this


def are_coarse(filters: Array) -> Array:
    """Which of them, dead ones aside, are a few thousand steps of a power of two at most.

    Counts and hand-made filters are. On whole numbers, their sums are exact in any order.
    """
    sizes = np.abs(filters, dtype=np.float32).reshape(len(filters), math.prod(filters.shape[1:]))
    largest = sizes.max(1, keepdims=True, initial=0)
    is_whole = sizes + largest * COARSE_STEPS - largest * COARSE_STEPS == sizes
    coarse: Array = (is_whole & (largest > DEAD_WEIGHT)).all(1)
    return coarse
