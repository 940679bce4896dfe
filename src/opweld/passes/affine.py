"""Rules that fold per-channel scales and shifts into the layer before them.

The arithmetic on weights that they leave behind runs once, when the model is prepared.
"""

from opweld.dtypes import f32, f64
from opweld.ir import Value
from opweld.ir.sizes import product
from opweld.opset import (
    batch_norm,
    bias_add,
    broadcast_to,
    conv,
    conv_transpose,
    is_fixed,
    known_array,
    linear,
    literal,
    matmul,
    per_channel,
    reshape,
    sqrt,
)
from opweld.passes.rounding import need_inexact_use
from opweld.rewrite import need, rule


def _vector(weight: Value, like: Value, axis: int) -> Value:
    """A weight that varies along only one axis of `like`, as a vector with an element for each."""
    need(is_fixed(weight), "the operand is not a weight")
    sizes = enumerate(weight.shape, like.rank - weight.rank)
    along = all(i >= 0 and (n == 1 or (i == axis and n == like.shape[i])) for i, n in sizes)
    need(along and isinstance(like.shape[axis], int), "the operand is not one value per channel")
    flat = reshape(weight, shape=(product(weight.shape),))
    return broadcast_to(flat, shape=(like.shape[axis],))


def _need_below(weight: Value, limit: float, otherwise: str) -> None:
    array = known_array(weight)
    need(array is None or float(abs(array).max(initial=0)) < limit, otherwise)


def _channel_axis(y: Value) -> int:
    """Of a layer whose only user is the match."""
    definition = y.producer.definition if y.producer else None
    need(definition in (conv, conv_transpose, bias_add, batch_norm, matmul, linear), "no layer")
    need(len(y.uses) == 1, "the layer's result is used elsewhere")
    return y.rank - 1 if definition in (matmul, linear) else 1


def _scaled(y: Value, scale: Value) -> Value:
    """The layer that gives `y`, with each output channel multiplied by its element of `scale`."""
    _channel_axis(y)
    op = y.producer
    assert op is not None
    x, w, *others = op.operands
    need(y.dtype in (f32, f64), "the dtype cannot hold the scaled weights closely")
    need(all(map(is_fixed, (w, *others))), "the layer's weights are not fixed")
    if op.definition is bias_add:
        need(_channel_axis(x) == 1, "the bias is along another axis than the layer's channels")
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


@rule(lambda y, shift: y + shift)
def fold_shift(y: Value, shift: Value) -> Value:
    """After a convolution it is a bias, and after a layer with a bias it joins that."""
    axis, op = _channel_axis(y), y.producer
    assert op is not None
    need(op.definition is not matmul, "the shift is not a whole bias")
    vector, operands = _vector(shift, y, axis), list(op.operands)
    if op.definition in (conv, conv_transpose):
        return bias_add(y, vector)
    bias = 1 if op.definition is bias_add else 2
    need(is_fixed(operands[bias]), "the layer's bias is not fixed")
    operands[bias] += vector
    return op.definition(*operands, **op.attributes)


@rule(lambda y, scale: y * scale)
def fold_scale(y: Value, scale: Value) -> Value:
    axis = _channel_axis(y)
    _need_below(scale, 1e18, "the scale could overflow the weights")
    return _scaled(y, _vector(scale, y, axis))


@rule(
    lambda y, gain, bias, average, variance, *, eps: batch_norm(
        y, gain, bias, average, variance, eps=eps
    )
)
def fold_batch_norm(y: Value, *, eps: float, **statistics: Value) -> Value:
    need(_channel_axis(y) == 1, "the layer's channels are not those that are normalised")
    vectors = all(x.shape == y.shape[1:2] and is_fixed(x) for x in statistics.values())
    need(vectors, "the statistics are not fixed vectors")
    scale = statistics["gain"] / sqrt(statistics["variance"] + eps)
    shift = statistics["bias"] - statistics["average"] * scale
    return _scaled(y, scale) + per_channel(shift, y)


@rule(
    lambda x, average, deviation: (x - average) / deviation,
    lambda x, average, gain: (x - average) * gain,
    lambda x, gain, bias: x * gain + bias,
)
def find_batch_norm(x: Value, **weights: Value) -> Value:
    need(x.rank > 2 and x.dtype in (f32, f64) and not is_fixed(x), "it is not applied to an image")
    need(any(product(w.shape) != 1 for w in weights.values()), "no operand varies by channel")
    given = {name: _vector(weight, x, 1) for name, weight in weights.items()}
    if "deviation" in weights:
        need_inexact_use(weights["deviation"])
    if "average" in weights:  # other runtimes compute x * gain - average * gain
        _need_below(weights["average"], 1e3, "the average is so large that it could cancel")
    zero, one = (broadcast_to(literal(n, x.dtype), shape=x.shape[1:2]) for n in (0, 1))
    gain = 1 / given["deviation"] if "deviation" in given else given["gain"]
    return batch_norm(x, gain, given.get("bias", zero), given.get("average", zero), one, eps=0)


RULES = [fold_bias, fold_shift, fold_scale, fold_batch_norm, find_batch_norm]
