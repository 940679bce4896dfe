"""Normalisation."""

from collections.abc import Sequence

from opweld import opset
from opweld.formats.common.size_operands import check_unrolled
from opweld.formats.onnx.table import Node, translates
from opweld.formats.onnx.tensors import dtype_of
from opweld.ir import Value, count_axis
from opweld.ir.sizes import product
from opweld.opset import as_dtype, literal, norms, reshape
from opweld.opset.elementwise import widened
from opweld.opset.norms import p_norm
from opweld.opset.reductions import moments
from opweld.opset.views import flattened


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
        found = moments(widened(y), (0, *range(2, y.rank)))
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
    # Before opset 17 it is ONNX Runtime's operator, whose result has the gain's dtype.
    to, bias = x.dtype if node.opset >= 17 else gain.dtype, bias or literal(0, x.dtype)
    y = norms.normalised(opset.layer_norm, x, gain, bias, axes=axes, eps=epsilon, to=to)
    if len(node.outputs) == 1:
        return [y]
    return [y, *norms.shift_and_scale(as_dtype(x, dtype_of(stash_type)), axes, epsilon)]


@translates("RMSNormalization", "SimplifiedLayerNormalization")  # the second is ONNX Runtime's
def rms_norm(
    x: Value, gain: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1, node: Node
) -> list[Value]:
    axes = tuple(range(count_axis(axis, x.rank), x.rank))
    y = norms.normalised(opset.rms_norm, x, gain, axes=axes, eps=epsilon, to=gain.dtype)
    if not node.wants(1):
        return [y]
    _, scale = norms.shift_and_scale(
        as_dtype(x, dtype_of(stash_type)), axes, epsilon, centred=False
    )
    return [y, scale]


@translates("InstanceNormalization")
def instance_norm(x: Value, gain: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    return norms.instance_norm(x, gain, bias, epsilon)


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
    return norms.group_norm(x, gain, bias, num_groups, epsilon, by_channel=node.opset >= 21)


@translates("MeanVarianceNormalization")
def standardised(x: Value, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Value:
    wide = widened(x)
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
    check_unrolled(size, "channels in a window")
    return norms.local_response_norm(x, size, alpha, beta, bias)
