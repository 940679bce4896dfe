"""Attention, and rotary position embedding."""

import math

from opweld.ir import Value, check, composite
from opweld.ir.requirements import require_equal
from opweld.opset.activations import softmax
from opweld.opset.elementwise import equal, where
from opweld.opset.indexing import concat
from opweld.opset.products import matmul
from opweld.opset.reductions import reduce_max, reduce_sum
from opweld.opset.sources import literal
from opweld.opset.views import broadcast_to, narrow, reshape, swap_last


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
