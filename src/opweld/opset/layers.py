"""Matrix products, and the layers of neural networks in terms of simpler operations."""

import math
from typing import Any

import numpy as np

from opweld.dtypes import NUMBERS, Array
from opweld.ir import TensorType, Value, check, composite, primitive
from opweld.ir.requirements import broadcast_shapes, require_equal
from opweld.opset.elementwise import as_dtype, common_dtype, erf, exp, log, maximum, sqrt, tanh
from opweld.opset.reductions import mean, reduce_max, reduce_sum
from opweld.opset.views import broadcast_to, reshape, swap_last


def _matmul(a: Array, b: Array) -> Any:
    return a.astype(np.float64) @ b if a.dtype.kind == "f" else a @ b


@primitive(_matmul)
def matmul(a: Value, b: Value) -> TensorType:
    """[..., m, k] times [..., k, n]. The leading axes broadcast."""
    check(min(a.rank, b.rank) >= 2, "both operands need at least two axes")
    require_equal(a.shape[-1], b.shape[-2], "inner sizes differ, {} and {}")
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return TensorType(common_dtype(a, b, among=NUMBERS), (*batch, a.shape[-2], b.shape[-1]))


@composite
def relu(x: Value) -> Value:
    return maximum(x, 0)


@composite
def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


@composite
def gelu(x: Value, *, approximate: bool = False) -> Value:
    if approximate:
        return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))
    return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))


@composite
def softmax(x: Value, *, axes: tuple[int, ...]) -> Value:
    weights = exp(x - reduce_max(x, axes=axes))
    return weights / reduce_sum(weights, axes=axes)


@composite
def log_softmax(x: Value, *, axes: tuple[int, ...]) -> Value:
    shifted = x - reduce_max(x, axes=axes)
    return shifted - log(reduce_sum(exp(shifted), axes=axes))


@composite
def layer_norm(x: Value, gain: Value, bias: Value, *, axes: tuple[int, ...], eps: float) -> Value:
    wide = as_dtype(x, x.dtype.computed)
    centred = wide - mean(wide, axes=axes)  # first, so that a large mean does not cancel
    scale = 1 / sqrt(mean(centred * centred, axes=axes) + eps)
    return as_dtype(centred * scale, x.dtype) * gain + bias


def per_channel(vector: Value, like: Value) -> Value:
    """A vector with one element per channel, shaped to broadcast along axis 1 of `like`."""
    check(like.rank >= 2, f"a tensor of rank {like.rank} has no channels")
    return reshape(vector, shape=(like.shape[1], *(1,) * (like.rank - 2)))


@composite
def batch_norm(
    x: Value, gain: Value, bias: Value, average: Value, variance: Value, *, eps: float
) -> Value:
    """Inference-time batch normalisation, with one element per channel in each statistic."""
    scale = gain / sqrt(variance + eps)
    return (x - per_channel(average, x)) * per_channel(scale, x) + per_channel(bias, x)


@composite
def attention(q: Value, k: Value, v: Value, mask: Value, *, scale: float) -> Value:
    """Scaled dot-product attention. `mask` is added to the scores, and cannot enlarge them."""
    scores = matmul(q, swap_last(k)) * scale
    return matmul(softmax(scores + broadcast_to(mask, shape=scores.shape), axes=(-1,)), v)
