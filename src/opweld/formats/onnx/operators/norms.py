"""Normalisation."""

from collections.abc import Callable, Sequence
from functools import reduce

from opweld import opset
from opweld.dtypes import DType
from opweld.formats.common.size_operands import check_unrolled
from opweld.formats.onnx.operators.windows import p_norm
from opweld.formats.onnx.table import Node, translates
from opweld.formats.onnx.tensors import dtype_of
from opweld.ir import Value, check, count_axis
from opweld.ir.sizes import product
from opweld.opset import as_dtype, literal, mean, per_channel, reshape
from opweld.opset.elementwise import widened
from opweld.opset.indexing import filled, padded
from opweld.opset.views import flattened


def moments(x: Value, axes: tuple[int, ...]) -> tuple[Value, Value]:
    """The mean and the variance."""
    centred = x - (average := mean(x, axes=axes))
    return average, mean(centred * centred, axes=axes)


def shift_and_scale(
    x: Value, axes: tuple[int, ...], epsilon: float, *, centred: bool = True
) -> list[Value]:
    """What a normalisation subtracts, and what it then multiplies by."""
    if centred:
        average, square = moments(x, axes)
    else:
        square = mean(x * x, axes=axes)
        average = filled(square.shape, 0, x.dtype)
    return [average, 1 / opset.sqrt(square + epsilon)]


def _normalised(
    norm: Callable[..., Value], *operands: Value, axes: tuple[int, ...], eps: float, to: DType
) -> Value:
    """Operands of mixed dtypes meet in one that holds them all, so that nothing overflows."""
    dtypes = {x.dtype for x in operands}
    if len(dtypes) > 1:
        wide = max((dtype.computed for dtype in dtypes), key=lambda dtype: dtype.bits)
        operands = tuple(as_dtype(x, wide) for x in operands)
    return as_dtype(norm(*operands, axes=axes, eps=eps), to)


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
    y = _normalised(opset.layer_norm, x, gain, bias, axes=axes, eps=epsilon, to=to)
    if len(node.outputs) == 1:
        return [y]
    return [y, *shift_and_scale(as_dtype(x, dtype_of(stash_type)), axes, epsilon)]


@translates("RMSNormalization", "SimplifiedLayerNormalization")  # the second is ONNX Runtime's
def rms_norm(
    x: Value, gain: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1, node: Node
) -> list[Value]:
    axes = tuple(range(count_axis(axis, x.rank), x.rank))
    y = _normalised(opset.rms_norm, x, gain, axes=axes, eps=epsilon, to=gain.dtype)
    if not node.wants(1):
        return [y]
    _, scale = shift_and_scale(as_dtype(x, dtype_of(stash_type)), axes, epsilon, centred=False)
    return [y, scale]


@translates("InstanceNormalization")
def instance_norm(x: Value, gain: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    gain, bias, axes = per_channel(gain, x), per_channel(bias, x), tuple(range(2, x.rank))
    return _normalised(opset.layer_norm, x, gain, bias, axes=axes, eps=epsilon, to=x.dtype)


def normalised_groups(
    x: Value, gain: Value, bias: Value, groups: int, epsilon: float, *, by_channel: bool = True
) -> Value:
    """`gain` and `bias` have an element for each channel, or else for each group."""
    check(x.rank > 1 and groups > 0, "needs channels, and a group")
    members = x.shape[1] // groups
    grouped = reshape(x, shape=(x.shape[0], groups, members, *x.shape[2:]))
    each = (groups, members if by_channel else 1, *(1 for _ in x.shape[2:]))
    gain, bias = reshape(gain, shape=each), reshape(bias, shape=each)
    axes = tuple(range(2, grouped.rank))
    y = _normalised(opset.layer_norm, grouped, gain, bias, axes=axes, eps=epsilon, to=x.dtype)
    return reshape(y, shape=x.shape)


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
    return normalised_groups(x, gain, bias, num_groups, epsilon, by_channel=node.opset >= 21)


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
    check(x.rank > 1 and size > 0, "needs channels, and a positive size")
    check_unrolled(size, "channels in a window")
    wide = widened(x)
    squares = padded(wide * wide, 1, (size - 1) // 2, size // 2)
    near = (opset.narrow(squares, axis=1, start=i, count=x.shape[1]) for i in range(size))
    base = reduce(opset.add, near) * (alpha / size) + bias
    return as_dtype(wide * opset.exp(opset.log(base) * -beta), x.dtype)
