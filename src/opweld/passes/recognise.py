"""Rules that find layers in the primitives that exporters spell them with, and fold them."""

import math
from typing import Any

from opweld.ir import Shape, Value
from opweld.ir.sizes import broadcast
from opweld.opset import (
    attention,
    batch_norm,
    conv,
    erf,
    gelu,
    layer_norm,
    literal,
    mean,
    per_channel,
    reshape,
    softmax,
    sqrt,
    swap_last,
    tanh,
)
from opweld.rewrite import need, need_scalar, rule

Axes = tuple[int, ...]


def _normalised(x: Value, gain: Value, bias: Value, eps: Value, *, axes: Axes) -> Value:
    centred = x - mean(x, axes=axes)
    return centred / sqrt(mean(centred * centred, axes=axes) + eps) * gain + bias


@rule(_normalised)
def find_layer_norm(x: Value, gain: Value, bias: Value, eps: Value, *, axes: Axes) -> Value:
    need(x.dtype.is_float, "the values are integers")
    return layer_norm(x, gain, bias, axes=axes, eps=need_scalar(eps))


@rule(lambda x: 0.5 * x * (1 + erf(x * math.sqrt(0.5))))
def find_gelu(x: Value) -> Value:
    return gelu(x)


@rule(lambda x: 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))))
def find_tanh_gelu(x: Value) -> Value:
    return gelu(x, approximate=True)


def _stretches_to(shape: Shape, target: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(broadcast(a, b) == b for a, b in pairs)


@rule(
    lambda q, kt, v, scale, mask, *, axes: softmax(q @ kt * scale + mask, axes=axes) @ v,
    lambda q, kt, v, scale, *, axes: softmax(q @ kt * scale, axes=axes) @ v,
    lambda q, kt, v, mask, *, axes: softmax(q @ kt + mask, axes=axes) @ v,
    lambda q, kt, v, *, axes: softmax(q @ kt, axes=axes) @ v,
)
def find_attention(
    q: Value,
    kt: Value,
    v: Value,
    scale: Value | None = None,
    mask: Value | None = None,
    *,
    axes: Axes,
) -> Value:
    scores = (q @ kt).shape
    need(axes == (len(scores) - 1,), "the softmax is not over the keys")
    for name, operand in (("scale", scale), ("mask", mask)):
        need(not operand or _stretches_to(operand.shape, scores), f"the {name} enlarges the scores")
    need(kt.shape[-1] == v.shape[-2], "the keys and values may differ in count")
    factor = need_scalar(scale) if scale else 1.0
    return attention(q, swap_last(kt), v, mask or literal(0, q.dtype), scale=factor)


@rule(
    lambda q, k, v, mask, factor, *, scale: attention(q * factor, k, v, mask, scale=scale),
    lambda q, k, v, mask, factor, *, scale: attention(q, k * factor, v, mask, scale=scale),
)
def fold_attention_scale(
    q: Value, k: Value, v: Value, mask: Value, factor: Value, *, scale: float
) -> Value:
    need(factor.rank <= min(q.rank, k.rank), "the factor adds axes")
    return attention(q, k, v, mask, scale=scale * need_scalar(factor))


@rule(
    lambda x, w, shift, gain, bias, average, variance, *, eps, **geometry: batch_norm(
        conv(x, w, **geometry) + shift, gain, bias, average, variance, eps=eps
    ),
    lambda x, w, gain, bias, average, variance, *, eps, **geometry: batch_norm(
        conv(x, w, **geometry), gain, bias, average, variance, eps=eps
    ),
)
def fold_batch_norm(
    x: Value,
    w: Value,
    gain: Value,
    bias: Value,
    average: Value,
    variance: Value,
    shift: Value | None = None,
    *,
    eps: float,
    **geometry: Any,
) -> Value:
    """Scaling a convolution's channel is scaling its filter, whatever the groups and padding."""
    outputs, space = w.shape[0], (1,) * (x.rank - 2)
    need({v.shape for v in (gain, bias, average, variance)} == {(outputs,)}, "the channels differ")
    if shift:
        need(shift.shape in ((outputs, *space), (1, outputs, *space)), "the sum is not a bias")
        average = average - reshape(shift, shape=(outputs,))
    scale = gain / sqrt(variance + eps)
    y = conv(x, w * reshape(scale, shape=(outputs, 1, *space)), **geometry)
    return y + per_channel(bias - average * scale, y)


RULES = [
    find_layer_norm,
    find_gelu,
    find_tanh_gelu,
    find_attention,
    fold_attention_scale,
    fold_batch_norm,
]
