"""Normalisation."""

from opweld.ir import Value, check, composite
from opweld.opset.channels import per_channel
from opweld.opset.elementwise import as_dtype, sqrt, widened
from opweld.opset.reductions import mean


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
