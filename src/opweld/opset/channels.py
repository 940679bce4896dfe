"""Operations along the axis of channels."""

from collections.abc import Callable

from opweld.ir import Value, check, composite
from opweld.opset.reductions import reduce_sum
from opweld.opset.views import moved_axis, reshape


def per_channel(vector: Value, like: Value) -> Value:
    """A vector with one element per channel, shaped to broadcast along axis 1 of `like`."""
    check(like.rank >= 2, f"a tensor of rank {like.rank} has no channels")
    return reshape(vector, shape=(like.shape[1], *(1,) * (like.rank - 2)))


@composite
def bias_add(x: Value, bias: Value) -> Value:
    """Adds one element of a vector to each channel."""
    check(bias.rank == 1, "the bias must be a vector")
    return x + per_channel(bias, x)


def channel_axis(data_format: str, rank: int) -> int:
    check(data_format in ("NHWC", "NCHW"), f'data_format is {data_format!r}, not "NHWC" or "NCHW"')
    check(rank >= 2, f"a tensor of rank {rank} has no channels")
    return 1 if data_format == "NCHW" else rank - 1


@composite
def bias_add_grad(grad: Value, *, data_format: str = "NHWC") -> Value:
    """The sum over every axis but the channels: the last for "NHWC", and axis 1 for "NCHW"."""
    channels = channel_axis(data_format, grad.rank)
    others = tuple(axis for axis in range(grad.rank) if axis != channels)
    return reshape(reduce_sum(grad, axes=others), shape=(grad.shape[channels],))


def channels_first(function: Callable[[Value], Value], x: Value, are_last: int) -> Value:
    """Applies a function of [batch, channels, *space], though the channels of `x` may be last."""
    return moved_axis(function(moved_axis(x, -1, 1)), 1, -1) if are_last else function(x)
