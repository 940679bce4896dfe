"""Normalisation."""

from collections.abc import Callable
from functools import reduce

from opweld.dtypes import DType
from opweld.ir import Shape, Value, check, composite
from opweld.opset.channels import per_channel
from opweld.opset.elementwise import absolute, add, as_dtype, exp, log, power, sqrt, widened
from opweld.opset.indexing import filled, padded
from opweld.opset.reductions import mean, moments
from opweld.opset.sources import literal
from opweld.opset.views import narrow, reshape


@composite
def layer_norm(x: Value, gain: Value, bias: Value, *, axes: tuple[int, ...], eps: float) -> Value:
    wide = widened(x)
    centred = wide - mean(wide, axes=axes)  # first, so that a large mean does not cancel
    deviation = sqrt(mean(centred * centred, axes=axes) + eps)
    return as_dtype(centred / deviation, x.dtype) * gain + bias


@composite
def rms_norm(x: Value, gain: Value, *, axes: tuple[int, ...], eps: float) -> Value:
    wide = widened(x)
    return as_dtype(wide / sqrt(mean(wide * wide, axes=axes) + eps), x.dtype) * gain


@composite
def batch_norm(
    x: Value, gain: Value, bias: Value, average: Value, variance: Value, *, eps: float
) -> Value:
    """Inference-time batch normalisation, with one element per channel in each statistic."""
    check({v.rank for v in (gain, bias, average, variance)} == {1}, "statistics must be vectors")
    scale = gain / sqrt(variance + eps)
    return (x - per_channel(average, x)) * per_channel(scale, x) + per_channel(bias, x)


def shift_and_scale(
    x: Value, axes: tuple[int, ...], epsilon: float, *, centred: bool = True
) -> list[Value]:
    """What a normalisation subtracts, and what it then multiplies by."""
    if centred:
        average, square = moments(x, axes)
    else:
        square = mean(x * x, axes=axes)
        average = filled(square.shape, 0, x.dtype)
    return [average, 1 / sqrt(square + epsilon)]


def normalised(
    norm: Callable[..., Value], *operands: Value, axes: tuple[int, ...], eps: float, to: DType
) -> Value:
    """Operands of mixed dtypes meet in one that holds them all, so that nothing overflows."""
    dtypes = {x.dtype for x in operands}
    if len(dtypes) > 1:
        wide = max((dtype.computed for dtype in dtypes), key=lambda dtype: dtype.bits)
        operands = tuple(as_dtype(x, wide) for x in operands)
    return as_dtype(norm(*operands, axes=axes, eps=eps), to)


def p_norm(x: Value, p: int, total: Callable[[Value], Value]) -> Value:
    """`total` adds up the elements of each vector."""
    size = absolute(widened(x))
    if p in (1, 2):
        return as_dtype(total(size) if p == 1 else sqrt(total(size * size)), x.dtype)
    check(p > 0, f"p must be positive, not {p}")
    return as_dtype(power(total(power(size, p)), 1 / p), x.dtype)


def trailing_norm(
    x: Value, gain: Value | None, bias: Value | None, first: int, each: Shape, eps: float
) -> Value:
    """A `layer_norm` over the axes from `first` on. The gain and the bias take the shape `each`."""
    gain, bias = (
        reshape(given, shape=each) if given else literal(neutral, x.dtype)
        for given, neutral in ((gain, 1), (bias, 0))
    )
    axes = tuple(range(first, x.rank))
    return normalised(layer_norm, x, gain, bias, axes=axes, eps=eps, to=x.dtype)


def instance_norm(x: Value, gain: Value | None, bias: Value | None, eps: float) -> Value:
    check(x.rank >= 2, f"a tensor of rank {x.rank} has no channels")
    return trailing_norm(x, gain, bias, 2, (x.shape[1], *(1,) * (x.rank - 2)), eps)


def group_norm(
    x: Value,
    gain: Value | None,
    bias: Value | None,
    groups: int,
    eps: float,
    *,
    by_channel: bool = True,
) -> Value:
    """`gain` and `bias` have an element for each channel, or else for each group."""
    check(x.rank > 1 and groups > 0, "needs channels, and a group")
    members = x.shape[1] // groups
    grouped = reshape(x, shape=(x.shape[0], groups, members, *x.shape[2:]))
    each = (groups, members if by_channel else 1, *(1,) * (x.rank - 2))
    return reshape(trailing_norm(grouped, gain, bias, 2, each, eps), shape=x.shape)


def local_response_norm(x: Value, size: int, alpha: float, beta: float, bias: float) -> Value:
    """Divides by a power of the mean square of `size` neighbouring channels."""
    check(x.rank > 1 and size > 0, "needs channels, and a positive size")
    wide = widened(x)
    squares = padded(wide * wide, 1, (size - 1) // 2, size // 2)
    near = (narrow(squares, axis=1, start=i, count=x.shape[1]) for i in range(size))
    base = reduce(add, near) * (alpha / size) + bias
    return as_dtype(wide * exp(log(base) * -beta), x.dtype)
