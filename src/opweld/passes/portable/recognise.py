"""Rules that find layers in the primitives that exporters spell them with."""

import math
from typing import Any

from opweld import opset
from opweld.ir import Shape, Size, Value
from opweld.ir.sizes import broadcast, estimate
from opweld.opset import (
    attention,
    erf,
    exp,
    hard_sigmoid,
    is_fixed,
    layer_norm,
    less,
    less_equal,
    literal,
    maximum,
    mean,
    minimum,
    narrow,
    reduce_max,
    reduce_sum,
    relu,
    rms_norm,
    sigmoid,
    softmax,
    sqrt,
    swap_last,
    tanh,
    transpose,
    where,
)
from opweld.opset.elementwise import is_nan
from opweld.opset.transformer import in_groups
from opweld.rewrite.rules import need, need_scalar, rule, rules_in

Axes = tuple[int, ...]
_FEW_QUERIES = 8


def _number(number: Any) -> Value:
    """In a pattern, a constant with this one element."""
    return opset.constant(value=number)


def _need_floats(x: Value) -> None:
    need(x.dtype.is_float, "the values are integers")


def _need_to_fit(operand: Value, shape: Shape, name: str) -> None:
    pairs = zip(reversed(operand.shape), reversed(shape), strict=False)
    fits = operand.rank <= len(shape) and all(broadcast(a, b) == b for a, b in pairs)
    need(fits, f"the {name} enlarges what it is applied to")


def _centred(x: Value, axes: Axes) -> Value:
    return x - mean(x, axes=axes)


def _root_mean_square(x: Value, eps: Value, axes: Axes) -> Value:
    return sqrt(mean(x * x, axes=axes) + eps)


@rule(
    lambda x, eps, *, axes: x / _root_mean_square(x, eps, axes),
    lambda x, eps, *, axes: x * (1 / _root_mean_square(x, eps, axes)),
)
def find_rms_norm(x: Value, eps: Value, *, axes: Axes) -> Value:
    return rms_norm(x, literal(1, x.dtype), axes=axes, eps=need_scalar(eps))


@rule(
    lambda x, gain, *, axes, eps: rms_norm(_centred(x, axes), gain, axes=axes, eps=eps),
)
def find_layer_norm(x: Value, gain: Value, *, axes: Axes, eps: float) -> Value:
    return layer_norm(x, gain, literal(0, x.dtype), axes=axes, eps=eps)


def _as_one_multiply_add(x: Value, gain: Value, bias: Value, eps: Value, *, axes: Axes) -> Value:
    """TensorFlow's spelling."""
    scale = 1 / _root_mean_square(_centred(x, axes), eps, axes) * gain
    return x * scale + (bias - mean(x, axes=axes) * scale)


def _from_moments(x: Value, gain: Value, bias: Value, eps: Value, *, axes: Axes) -> Value:
    """Flax's spelling."""
    average = mean(x, axes=axes)
    variance = relu(mean(x * x, axes=axes) - average * average)
    return (x - average) * (1 / sqrt(variance + eps)) * gain + bias


@rule(_as_one_multiply_add, _from_moments)
def find_expanded_layer_norm(
    x: Value, gain: Value, bias: Value, eps: Value, *, axes: Axes
) -> Value:
    return layer_norm(x, gain, bias, axes=axes, eps=need_scalar(eps))


def _need_parameter(parameter: Value, x: Value, axes: Axes) -> None:
    """Decline unless it varies only along the normalised axes, unlike a residual or a mask."""
    _need_to_fit(parameter, x.shape, "parameter")
    sizes = enumerate(parameter.shape, x.rank - parameter.rank)
    need(all(size == 1 or axis in axes for axis, size in sizes), "it varies along other axes")


@rule(
    lambda x, gain, *, axes, eps: rms_norm(x, _number(1), axes=axes, eps=eps) * gain,
)
def fold_rms_norm_gain(x: Value, gain: Value, *, axes: Axes, eps: float) -> Value:
    _need_parameter(gain, x, axes)
    return rms_norm(x, gain, axes=axes, eps=eps)


@rule(
    lambda x, gain, *, axes, eps: layer_norm(x, _number(1), _number(0), axes=axes, eps=eps) * gain,
    lambda x, gain, bias, *, axes, eps: layer_norm(x, gain, _number(0), axes=axes, eps=eps) + bias,
)
def fold_layer_norm_parameters(
    x: Value, gain: Value, bias: Value | None = None, *, axes: Axes, eps: float
) -> Value:
    _need_parameter(bias or gain, x, axes)
    return layer_norm(x, gain, bias or literal(0, x.dtype), axes=axes, eps=eps)


@rule(
    lambda x: 0.5 * x * (1 + erf(x * math.sqrt(0.5))),
    lambda x: 0.5 * x * (1 + erf(x / math.sqrt(2))),
    lambda x: x * (0.5 + 0.5 * erf(x * math.sqrt(0.5))),
    lambda x: x * (0.5 + 0.5 * erf(x / math.sqrt(2))),
)
def find_gelu(x: Value) -> Value:
    return opset.gelu(x)


_GELU_SLOPE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


@rule(
    lambda x: 0.5 * x * (1 + tanh(_GELU_SLOPE * (x + _GELU_CUBIC * x * x * x))),
    lambda x: 0.5 * x * (1 + tanh(_GELU_SLOPE * x * (1 + _GELU_CUBIC * x * x))),
)
def find_tanh_gelu(x: Value) -> Value:
    return opset.gelu(x, approximate=True)


@rule(lambda x: maximum(x, 0))
def find_relu(x: Value) -> Value:
    _need_floats(x)
    return relu(x)


@rule(lambda x: 1 / (1 + exp(-x)))
def find_sigmoid(x: Value) -> Value:
    return sigmoid(x)


@rule(lambda x: x * sigmoid(x), lambda x: x / (1 + exp(-x)))
def find_silu(x: Value) -> Value:
    return opset.silu(x)


@rule(lambda x: x * hard_sigmoid(x, slope=1 / 6, offset=0.5))
def find_hard_swish(x: Value) -> Value:
    return opset.hard_swish(x)


@rule(
    lambda x, slope: where(less(x, 0), x * slope, x),
    lambda x, slope: where(less_equal(x, 0), x * slope, x),
    lambda x, slope: where(less(0, x), x, x * slope),
    lambda x, slope: where(less_equal(0, x), x, x * slope),
    lambda x, slope: relu(x) + slope * minimum(x, 0),
    lambda x, slope: relu(x) - slope * relu(-x),
    lambda x, slope: relu(x) + slope * (x - opset.absolute(x)) * 0.5,
)
def find_prelu(x: Value, slope: Value) -> Value:
    _need_floats(x)
    need(is_fixed(slope), "the slope is not a weight")
    return opset.prelu(x, slope)


@rule(lambda x, negated: relu(x) + negated * relu(-x))
def find_negated_prelu(x: Value, negated: Value) -> Value:
    """Keras's spelling."""
    _need_floats(x)
    need(is_fixed(negated), "the slope is not a weight")
    return opset.prelu(x, -negated)


def _shares_of(weights: Value, axes: Axes) -> Value:
    return weights / reduce_sum(weights, axes=axes)


@rule(lambda x, *, axes: _shares_of(exp(x - reduce_max(x, axes=axes)), axes))
def find_softmax(x: Value, *, axes: Axes) -> Value:
    return softmax(x, axes=axes)


def _log_shares_of(x: Value, axes: Axes) -> Value:
    return x - opset.log(reduce_sum(exp(x), axes=axes))


@rule(lambda x, *, axes: _log_shares_of(x - reduce_max(x, axes=axes), axes))
def find_log_softmax(x: Value, *, axes: Axes) -> Value:
    return opset.log_softmax(x, axes=axes)


def _need_factor(factor: Value | None, divisor: Value | None) -> float:
    """The scale of attention scores. It may be moved, as their rounding is not fixed anyway."""
    above, below = (need_scalar(x) if x else 1.0 for x in (factor, divisor))
    need(all(1e-9 < abs(x) < 1e9 for x in (above, below)), "the scale could overflow or vanish")
    return above / below


@rule(lambda hidden, x, v, *, axes: where(hidden, _number(0), softmax(x, axes=axes)) @ v)
def clear_rows_after_attention(hidden: Value, x: Value, v: Value, *, axes: Axes) -> Value:
    """A query whose keys are all masked gives zeros, whatever their values are."""
    need(axes == (x.rank - 1,), "the softmax is not over the keys")
    need(hidden.shape[-1:] in ((), (1,)), "it clears parts of rows")
    return where(hidden, literal(0, v.dtype), softmax(x, axes=axes) @ v)


def _without_nans(x: Value) -> Value:
    return where(is_nan(x), _number(0), x)


@rule(lambda x, v, *, axes: _without_nans(softmax(x, axes=axes)) @ v)
def clear_nans_after_attention(x: Value, v: Value, *, axes: Axes) -> Value:
    """PyTorch's guard for fully masked rows. A row of a softmax is all NaN, or has none."""
    need(axes == (x.rank - 1,), "the softmax is not over the keys")
    need(x.rank > 1 and estimate(x.shape[-2]) > _FEW_QUERIES, "it would read the values twice")
    y = softmax(x, axes=axes) @ v
    return where(is_nan(y), reduce_sum(v * 0, axes=(v.rank - 2,)), y)


@rule(
    lambda q, kt, v, scale, mask, *, axes: softmax(q @ kt * scale + mask, axes=axes) @ v,
    lambda q, kt, v, scale, *, axes: softmax(q @ kt * scale, axes=axes) @ v,
    lambda q, kt, v, divisor, mask, *, axes: softmax(q @ kt / divisor + mask, axes=axes) @ v,
    lambda q, kt, v, divisor, *, axes: softmax(q @ kt / divisor, axes=axes) @ v,
    lambda q, kt, v, mask, *, axes: softmax(q @ kt + mask, axes=axes) @ v,
    lambda q, kt, v, *, axes: softmax(q @ kt, axes=axes) @ v,
)
def find_attention(
    q: Value,
    kt: Value,
    v: Value,
    scale: Value | None = None,
    divisor: Value | None = None,
    mask: Value | None = None,
    *,
    axes: Axes,
) -> Value:
    scores = (q @ kt).shape
    need(axes == (len(scores) - 1,), "the softmax is not over the keys")
    for name, operand in (("scale", scale or divisor), ("mask", mask)):
        if operand:
            _need_to_fit(operand, scores, name)
    need(kt.shape[-1] == v.shape[-2], "the keys and values may differ in count")
    factor = _need_factor(scale, divisor)
    return attention(q, swap_last(kt), v, mask or literal(0, q.dtype), scale=factor)


@rule(
    lambda q, k, v, mask, factor, *, scale: attention(q * factor, k, v, mask, scale=scale),
    lambda q, k, v, mask, factor, *, scale: attention(q, k * factor, v, mask, scale=scale),
    lambda q, k, v, mask, divisor, *, scale: attention(q / divisor, k, v, mask, scale=scale),
    lambda q, k, v, mask, divisor, *, scale: attention(q, k / divisor, v, mask, scale=scale),
    lambda q, k, v, mask, factor, *, scale, perm: attention(
        q, transpose(k * factor, perm=perm), v, mask, scale=scale
    ),
)
def fold_attention_scale(
    q: Value, k: Value, v: Value, mask: Value, *, scale: float, perm: Axes = (), **by: Value
) -> Value:
    (factor,), number = by.values(), _need_factor(by.get("factor"), by.get("divisor"))
    need(q.dtype.computed is q.dtype, "unscaled scores could overflow a half type")
    need(factor.rank <= min(q.rank, k.rank), "the factor adds axes")
    return attention(q, transpose(k, perm=perm) if perm else k, v, mask, scale=scale * number)


def _repeated(x: Value, copies: Shape, heads: Shape) -> Value:
    return opset.reshape(opset.broadcast_to(x, shape=copies), shape=heads)


@rule(
    lambda q, k, v, mask, *, scale, k_copies, k_heads, v_copies, v_heads: attention(
        q, _repeated(k, k_copies, k_heads), _repeated(v, v_copies, v_heads), mask, scale=scale
    )
)
def find_grouped_heads(
    q: Value, k: Value, v: Value, mask: Value, *, scale: float, **shapes: Shape
) -> Value:
    """Exporters repeat each head of keys and values for its group of queries."""
    need(q.rank == 4 and len(shapes["k_copies"]) == 5, "the axes are not batch, heads and matrix")
    batch, groups, members = shapes["k_copies"][:3]
    for name, x in (("k", k), ("v", v)):
        copies, heads, matrix = shapes[f"{name}_copies"], shapes[f"{name}_heads"], x.shape[-2:]
        need(copies == (batch, groups, members, *matrix), "more than the heads are repeated")
        need(heads == (batch, groups * members, *matrix), "the repeats do not become heads")
    need(q.shape[1] == groups * members, "the queries have other heads")
    need(mask.rank < 3 or mask.shape[-3] in (1, q.shape[1]), "the mask has other heads")
    y = attention(in_groups(q, groups), k, v, in_groups(mask, groups), scale=scale)
    return opset.reshape(y, shape=(y.shape[0], q.shape[1], *y.shape[3:]))


def _rotated(x: Value, cos: Value, sin: Value, *, half: Size) -> Value:
    first, second = (narrow(x, axis=-1, start=at, count=half, step=1) for at in (0, half))
    return x * cos + opset.concat(-second, first, axis=-1) * sin


@rule(_rotated)
def find_rotary(x: Value, cos: Value, sin: Value, *, half: Size) -> Value:
    need(x.shape[-1] == 2 * half, "the halves do not make up the axis")
    return opset.rotary(x, cos, sin)


RULES = rules_in(globals())
