"""Normalisation."""

from collections.abc import Sequence
from functools import reduce

from opweld import opset
from opweld.formats.onnx.operators.windows import p_norm
from opweld.formats.onnx.tensors import dtype_of
from opweld.formats.onnx.translation import Node, translates
from opweld.ir import Value, check, count_axis
from opweld.ir.sizes import product
from opweld.opset import as_dtype, literal, mean, per_channel, reshape
from opweld.opset.indexing import padded
from opweld.opset.views import flattened


def moments(x: Value, axes: tuple[int, ...]) -> tuple[Value, Value]:
    """The mean and the variance."""
    centred = x - (average := mean(x, axes=axes))
    return average, mean(centred * centred, axes=axes)


@translates("BatchNormalization")
def batch_norm(
    x: Value,
    gain: Value,
    bias: Value,
    average: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    node: Node,
) -> list[Value]:
    # Without `spatial`, every element of a sample has statistics of its own.
    y = x if spatial and x.rank > 1 else reshape(x, shape=(*x.shape[:1], product(x.shape[1:])))
    statistics, running = [flattened(average), flattened(variance)], []
    if training_mode or (node.opset < 14 and any(node.outputs[1:])):
        found = moments(as_dtype(y, y.dtype.computed), (0, *range(2, y.rank)))
        olds, statistics = statistics, list(map(flattened, found))
        running = [
            old * momentum + as_dtype(new, old.dtype) * (1 - momentum)
            for old, new in zip(olds, statistics, strict=True)
        ]
    # A variance soon overflows a half type, so such models keep their statistics wider.
    dtype = max((each.dtype for each in (x, gain, *statistics)), key=lambda dtype: dtype.bits)
    y, *vectors = (as_dtype(v, dtype) for v in (y, flattened(gain), flattened(bias), *statistics))
    y = opset.batch_norm(y, vectors[0], vectors[1], vectors[2], vectors[3], eps=epsilon)
    return [reshape(as_dtype(y, x.dtype), shape=x.shape), *running]


@translates("LayerNormalization")
def layer_norm(
    x: Value,
    gain: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    node: Node,
) -> list[Value]:
    axes = tuple(range(count_axis(axis, x.rank), x.rank))
    results = [opset.layer_norm(x, gain, bias or literal(0, x.dtype), axes=axes, eps=epsilon)]
    if len(node.outputs) > 1:
        average, variance = moments(as_dtype(x, dtype_of(stash_type)), axes)
        results += [average, 1 / opset.sqrt(variance + epsilon)]
    return results


@translates("RMSNormalization", "SimplifiedLayerNormalization")  # the second is ONNX Runtime's
def rms_norm(
    x: Value, gain: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    axes = tuple(range(count_axis(axis, x.rank), x.rank))
    return opset.rms_norm(as_dtype(x, gain.dtype), gain, axes=axes, eps=epsilon)


@translates("InstanceNormalization")
def instance_norm(x: Value, gain: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    gain, bias = per_channel(gain, x), per_channel(bias, x)
    return opset.layer_norm(x, gain, bias, axes=tuple(range(2, x.rank)), eps=epsilon)


# The standard's bodies of these two take the variance as a difference of squares, which cancels.
@translates("GroupNormalization")
def group_norm(
    x: Value,
    gain: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    node: Node,
) -> Value:
    check(x.rank > 1 and num_groups > 0, "needs channels, and a group")
    members = x.shape[1] // num_groups
    grouped = reshape(x, shape=(x.shape[0], num_groups, members, *x.shape[2:]))
    each = (num_groups, members if node.opset >= 21 else 1, *(1 for _ in x.shape[2:]))
    gain, bias = reshape(gain, shape=each), reshape(bias, shape=each)
    y = opset.layer_norm(grouped, gain, bias, axes=tuple(range(2, grouped.rank)), eps=epsilon)
    return reshape(y, shape=x.shape)


@translates("MeanVarianceNormalization")
def standardised(x: Value, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Value:
    wide = as_dtype(x, x.dtype.computed)
    average, variance = moments(wide, tuple(axes or range(x.rank)))
    return as_dtype((wide - average) / (opset.sqrt(variance) + epsilon), x.dtype)


@translates("LpNormalization")
def unit_vectors(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    length = p_norm(x, p, lambda y: opset.reduce_sum(y, axes=(axis,)))
    return opset.where(opset.equal(length, 0), length, x / length)


@translates("LRN")
def local_response_norm(
    x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1
) -> Value:
    check(x.rank > 1 and size > 0, "needs channels, and a positive size")
    wide = as_dtype(x, x.dtype.computed)
    squares = padded(wide * wide, 1, (size - 1) // 2, size // 2)
    near = (opset.narrow(squares, axis=1, start=i, count=x.shape[1]) for i in range(size))
    base = reduce(opset.add, near) * (alpha / size) + bias
    return as_dtype(wide * opset.exp(opset.log(base) * -beta), x.dtype)
