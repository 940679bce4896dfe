"""Matrix products, and the layers of neural networks in terms of simpler operations."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opweld.dtypes import COMPLEX, FLOATS, NUMBERS, Array
from opweld.ir import TensorType, Trait, Value, check, composite, primitive
from opweld.ir.composite import composite_with
from opweld.ir.requirements import broadcast_shapes, require_equal
from opweld.opset.elementwise import (
    absolute,
    as_dtype,
    common_dtype,
    equal,
    erf,
    exp,
    less,
    log,
    maximum,
    minimum,
    sqrt,
    tanh,
    where,
)
from opweld.opset.indexing import concat
from opweld.opset.reductions import mean, reduce_max, reduce_sum
from opweld.opset.sources import literal
from opweld.opset.views import broadcast_to, narrow, reshape, squeeze, swap_last, unsqueeze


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


@composite
def linear(x: Value, w: Value, b: Value) -> Value:
    """`x @ w + b`, for one matrix `w` and one element of `b` per column."""
    check((w.rank, b.rank) == (2, 1), "needs a matrix and a vector")
    return matmul(x, w) + reshape(b, shape=w.shape[1:])


@composite_with(Trait.ELEMENTWISE)
def relu(x: Value) -> Value:
    return maximum(x, 0)


@composite_with(Trait.ELEMENTWISE)
def prelu(x: Value, slope: Value) -> Value:
    return where(less(x, 0), x * slope, x)


@composite_with(Trait.ELEMENTWISE)
def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


@composite_with(Trait.ELEMENTWISE)
def silu(x: Value) -> Value:
    return x / (1 + exp(-x))


@composite_with(Trait.ELEMENTWISE)
def hard_sigmoid(x: Value, *, slope: float, offset: float) -> Value:
    common_dtype(x, among=FLOATS)
    return minimum(maximum(x * slope + offset, 0), 1)


@composite_with(Trait.ELEMENTWISE)
def hard_swish(x: Value) -> Value:
    return x * hard_sigmoid(x, slope=1 / 6, offset=0.5)


@composite_with(Trait.ELEMENTWISE)
def gelu(x: Value, *, approximate: bool = False) -> Value:
    if approximate:
        return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))
    return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))


@composite
def softmax(x: Value, *, axes: tuple[int, ...]) -> Value:
    weights = exp(x - reduce_max(x, axes=axes))
    return weights / reduce_sum(weights, axes=axes)


def log_of_one_plus(x: Value) -> Value:
    """For a finite `x`, in vectors. The quotient makes up for what adding 1 has rounded away."""
    whole = 1 + x
    return where(equal(whole, 1), x, log(whole) * (x / (whole - 1)))


@composite
def log_softmax(x: Value, *, axes: tuple[int, ...]) -> Value:
    shifted = x - reduce_max(x, axes=axes)
    # The largest term is 1. It stays out of the sum, or the least likely ones would vanish in it.
    is_peak = equal(shifted, 0)
    others = reduce_sum(where(is_peak, shifted, exp(shifted)), axes=axes)
    return shifted - log_of_one_plus(
        others + (reduce_sum(as_dtype(is_peak, x.dtype), axes=axes) - 1)
    )


@composite
def layer_norm(x: Value, gain: Value, bias: Value, *, axes: tuple[int, ...], eps: float) -> Value:
    wide = as_dtype(x, x.dtype.computed)
    centred = wide - mean(wide, axes=axes)  # first, so that a large mean does not cancel
    deviation = sqrt(mean(centred * centred, axes=axes) + eps)
    return as_dtype(centred / deviation, x.dtype) * gain + bias


@composite
def rms_norm(x: Value, gain: Value, *, axes: tuple[int, ...], eps: float) -> Value:
    wide = as_dtype(x, x.dtype.computed)
    return as_dtype(wide / sqrt(mean(wide * wide, axes=axes) + eps), x.dtype) * gain


def per_channel(vector: Value, like: Value) -> Value:
    """A vector with one element per channel, shaped to broadcast along axis 1 of `like`."""
    check(like.rank >= 2, f"a tensor of rank {like.rank} has no channels")
    return reshape(vector, shape=(like.shape[1], *(1,) * (like.rank - 2)))


@composite
def bias_add(x: Value, bias: Value) -> Value:
    """Adds one element of a vector to each channel."""
    check(bias.rank == 1, "the bias must be a vector")
    return x + per_channel(bias, x)


def channel_axis(data_format: str, rank: int) -> int:
    check(data_format in ("NHWC", "NCHW"), f'data_format is {data_format!r}, not "NHWC" or "NCHW"')
    check(rank >= 2, f"a tensor of rank {rank} has no channels")
    return 1 if data_format == "NCHW" else rank - 1


@composite
def bias_add_grad(grad: Value, *, data_format: str = "NHWC") -> Value:
    """The sum over every axis but the channels: the last for "NHWC", and axis 1 for "NCHW"."""
    channels = channel_axis(data_format, grad.rank)
    others = tuple(axis for axis in range(grad.rank) if axis != channels)
    return reshape(reduce_sum(grad, axes=others), shape=(grad.shape[channels],))


@composite
def batch_norm(
    x: Value, gain: Value, bias: Value, average: Value, variance: Value, *, eps: float
) -> Value:
    """Inference-time batch normalisation, with one element per channel in each statistic."""
    check({v.rank for v in (gain, bias, average, variance)} == {1}, "statistics must be vectors")
    scale = gain / sqrt(variance + eps)
    return (x - per_channel(average, x)) * per_channel(scale, x) + per_channel(bias, x)


@composite
def rotary(x: Value, cos: Value, sin: Value) -> Value:
    """Rotary position embedding: the two halves of the last axis are x and y of the points."""
    check(x.rank, "needs an axis to rotate along")
    half = x.shape[-1] // 2
    first, second = (narrow(x, axis=-1, start=start, count=half) for start in (0, half))
    return x * cos + reshape(concat(-second, first, axis=-1), shape=x.shape) * sin


@composite
def attention(q: Value, k: Value, v: Value, mask: Value, *, scale: float) -> Value:
    """Scaled dot-product attention. `mask` is added to the scores, and cannot enlarge them."""
    scores = matmul(q, swap_last(k)) * scale
    return matmul(softmax(scores + broadcast_to(mask, shape=scores.shape), axes=(-1,)), v)


@composite
def attention_gradients(
    grad: Value, q: Value, k: Value, v: Value, mask: Value, *, scale: float
) -> Value:
    """Those for `q`, `k` and `v`, one below the other. A row that is all masked has no weights."""
    alike = grad.rank == q.rank == k.rank == v.rank >= 2
    check(alike, "needs operands of one rank")
    for ours, theirs in ((grad.shape, q.shape), (v.shape, k.shape), (k.shape[:-2], q.shape[:-2])):
        for sizes in zip(ours, theirs, strict=True):
            require_equal(*sizes, "sizes {} and {} differ")
    scores = matmul(q, swap_last(k)) * scale
    scores += broadcast_to(mask, shape=scores.shape)
    is_hidden = equal(reduce_max(scores, axes=(-1,)), -math.inf)
    weights = where(is_hidden, literal(0, q.dtype), softmax(scores, axes=(-1,)))
    pull = matmul(grad, swap_last(v))
    pull = weights * (pull - reduce_sum(pull * weights, axes=(-1,))) * scale
    return concat(pull @ k, swap_last(pull) @ q, swap_last(weights) @ grad, axis=-2)


def softplus(x: Value) -> Value:
    """log(1 + exp(x)) as it stands would overflow from 89 on."""
    return relu(x) + log_of_one_plus(exp(-absolute(x)))


def with_vectors(multiply: Callable[[Value, Value], Value], a: Value, b: Value) -> Value:
    """A vector is a row on the left and a column on the right, and the result loses that axis."""
    left = unsqueeze(a, [0]) if a.rank == 1 else a
    right = unsqueeze(b, [1]) if b.rank == 1 else b
    dropped = [-2] * (a.rank == 1) + [-1] * (b.rank == 1)
    return squeeze(multiply(left, right), dropped) if dropped else multiply(left, right)
