"""Rules that fold per-channel scales and shifts into the layer before them.

They change how a sum is rounded, so they skip sums that may be exact. The arithmetic that they add
on weights runs once, when the model is prepared.
"""

import numpy as np

from opweld.dtypes import Array, f32, f64
from opweld.ir import Value
from opweld.ir.sizes import product
from opweld.opset import (
    batch_norm,
    bias_add,
    broadcast_to,
    conv,
    conv_transpose,
    is_fixed,
    linear,
    literal,
    matmul,
    reshape,
    sqrt,
)
from opweld.opset.folding import evaluate
from opweld.opset.halves import stored_dtype
from opweld.opset.products import are_coarse
from opweld.opset.quantised import is_dequantised
from opweld.rewrite.rules import Declined, need, rule, rules_in

_LARGEST_WEIGHT = 1e9  # for weights and scales that are multiplied together
_LARGEST_SHIFT = 1e3  # a larger one may be a rounding trick, or could cancel


def _vector(weight: Value, like: Value, axis: int) -> Value:
    """A weight that varies along only one axis of `like`, as a vector with an element for each."""
    need(is_fixed(weight), "the operand is not a weight")
    sizes = enumerate(weight.shape, like.rank - weight.rank)
    along = all(i >= 0 and (n == 1 or (i == axis and n == like.shape[i])) for i, n in sizes)
    need(along and isinstance(like.shape[axis], int), "the operand is not one value per channel")
    flat = reshape(weight, shape=(product(weight.shape),))
    return broadcast_to(flat, shape=(like.shape[axis],))


def _need_below(weight: Value, limit: float, otherwise: str) -> Array:
    array = evaluate(weight)
    if array is None:
        raise Declined("a weight is not known")
    need(-limit < float(array.min(initial=0)) and float(array.max(initial=0)) < limit, otherwise)
    return array


def _need_factor(factor: Value, too_large: str) -> Array:
    """Decline if folding could take the weights out of range. Single tiny ones are only dead."""
    array = _need_below(factor, _LARGEST_WEIGHT, too_large)
    largest = max(float(array.max(initial=0)), -float(array.min(initial=0)))
    need(not 0 < largest < 1 / _LARGEST_WEIGHT, "the scaled weights could underflow")
    return array


def _need_rounded(y: Value) -> None:
    """Decline for a layer whose results may be exact, such as one that counts."""
    op = y.producer
    assert op is not None
    x, w, *_ = op.operands
    if op.definition is bias_add:
        need(_channel_axis(x) == 1, "the bias is along another axis than the layer's channels")
        _need_rounded(x)
        return
    need(not is_dequantised(w), "the weights would no longer be quantised")
    weights = _need_factor(w, "the weights could overflow")
    if op.definition is batch_norm:
        need(op.attributes["eps"] != 0, "the layer is plain arithmetic")
    else:
        filters = np.moveaxis(weights, {conv: 0, conv_transpose: 1}.get(op.definition, -1), 0)
        need(not are_coarse(filters).any(), "the layer's sums may be exact")


def _need_scale(y: Value, scale: Value) -> Value:
    _need_factor(scale, "the scale could overflow the weights")
    _need_rounded(y)
    return scale


def _channel_axis(y: Value) -> int:
    """The channel axis of a layer. Declines if anything but the match uses the layer."""
    definition = y.producer.definition if y.producer else None
    need(definition in (conv, conv_transpose, bias_add, batch_norm, matmul, linear), "no layer")
    need(len(y.uses) == 1, "the layer's result is used elsewhere")
    return y.rank - 1 if definition in (matmul, linear) else 1


def _scaled(y: Value, scale: Value) -> Value:
    """The layer that gives `y`, with each output channel multiplied by its element of `scale`."""
    op = y.producer
    assert op is not None
    x, w, *others = op.operands
    dtype = stored_dtype(w) if w.rank > 1 else y.dtype  # only matrices are worth keeping small
    need(dtype in (f32, f64), "the dtype cannot hold the scaled weights closely")
    need(all(map(is_fixed, (w, *others))), "the layer's weights are not fixed")
    if op.definition is bias_add:
        return bias_add(_scaled(x, scale), w * scale)
    if op.definition is batch_norm:
        return batch_norm(x, w * scale, others[0] * scale, *others[1:], **op.attributes)
    if op.definition is conv:
        scale = reshape(scale, shape=(*scale.shape, *(1,) * (w.rank - 1)))
    elif op.definition is conv_transpose:
        groups, (channels, outputs, *window) = op.attributes["groups"], w.shape
        by_group = reshape(scale, shape=(groups, 1, outputs))
        spread = broadcast_to(by_group, shape=(groups, channels // groups, outputs))
        scale = reshape(spread, shape=(channels, outputs, *(1 for _ in window)))
    return op.definition(x, w * scale, *(bias * scale for bias in others), **op.attributes)


@rule(lambda x, w, b: matmul(x, w) + b)
def fold_bias(x: Value, w: Value, b: Value) -> Value:
    need(w.rank == 2, "the right operand is not one matrix")
    need(
        b.shape[-1:] == w.shape[-1:] == (product(b.shape),), "the bias is not one value per column"
    )
    return linear(x, w, reshape(b, shape=w.shape[-1:]))


def _shifted(y: Value, shift: Value) -> Value:
    """The layer that gives `y`, plus `shift`: as a new bias, or added to the existing one."""
    op = y.producer
    assert op is not None
    if op.definition in (conv, conv_transpose):
        return bias_add(y, shift)
    if op.definition is matmul:
        need(op.operands[1].rank == 2, "the right operand is not one matrix")
        return linear(op.operands[0], op.operands[1], shift)
    operands, bias = list(op.operands), 1 if op.definition is bias_add else 2
    need(is_fixed(operands[bias]), "the layer's bias is not fixed")
    operands[bias] += shift
    return op.definition(*operands, **op.attributes)


@rule(lambda y, shift: y + shift, lambda y, average: y - average)
def fold_shift(y: Value, shift: Value | None = None, average: Value | None = None) -> Value:
    axis, given = _channel_axis(y), shift or average
    assert y.producer is not None and given is not None
    need(y.producer.definition is not matmul, "the shift is not a whole bias")
    vector = _vector(given, y, axis)
    if y.producer.definition not in (conv, conv_transpose):
        bias = y.producer.operands[1 if y.producer.definition is bias_add else 2]
        too_large = "a shift is so large that it rounds the sum"
        if _need_below(bias, _LARGEST_SHIFT, too_large).any():  # adding to 0 rounds nothing
            _need_below(vector, _LARGEST_SHIFT, too_large)
            _need_rounded(y)
    return _shifted(y, vector if shift else -vector)


@rule(lambda y, scale: y * scale, lambda y, divisor: y / divisor)
def fold_scale(y: Value, scale: Value | None = None, divisor: Value | None = None) -> Value:
    given = scale or divisor
    assert given is not None
    vector = _vector(given, y, _channel_axis(y))
    return _scaled(y, _need_scale(y, vector if scale else 1 / vector))


@rule(
    lambda y, gain, bias, average, variance, *, eps: batch_norm(
        y, gain, bias, average, variance, eps=eps
    )
)
def fold_batch_norm(y: Value, *, eps: float, **statistics: Value) -> Value:
    need(_channel_axis(y) == 1, "the layer's channels are not those that are normalised")
    vectors = all(x.shape == y.shape[1:2] and is_fixed(x) for x in statistics.values())
    need(vectors, "the statistics are not fixed vectors")
    scale = _need_scale(y, statistics["gain"] / sqrt(statistics["variance"] + eps))
    # In this order, a sum of zeros gives exactly what it gave before.
    centred = _shifted(y, -statistics["average"])
    return _shifted(_scaled(centred, scale), statistics["bias"])


@rule(
    lambda x, average, gain: (x - average) * gain,
    lambda x, gain, bias: x * gain + bias,
)
def find_batch_norm(x: Value, **weights: Value) -> Value:
    need(x.rank > 2 and x.dtype in (f32, f64) and not is_fixed(x), "it is not applied to an image")
    need(any(product(w.shape) != 1 for w in weights.values()), "no operand varies by channel")
    given = {name: _vector(weight, x, 1) for name, weight in weights.items()}
    if "average" in weights:  # other runtimes compute x * gain - average * gain
        _need_below(weights["average"], _LARGEST_SHIFT, "the average could cancel")
    bias, average, one = (
        broadcast_to(literal(n, x.dtype), shape=x.shape[1:2]) for n in (-0.0, 0, 1)
    )
    bias, average = given.get("bias", bias), given.get("average", average)
    return batch_norm(x, given["gain"], bias, average, one, eps=0)


RULES = rules_in(globals())
