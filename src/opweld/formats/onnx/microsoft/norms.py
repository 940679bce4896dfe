"""Normalisations, most of which first add a skip connection."""

from opweld import opset
from opweld.dtypes import f32
from opweld.formats.onnx.microsoft.forms import Form, checked, fits
from opweld.formats.onnx.table import Node, translates
from opweld.ir import Value, check
from opweld.opset import as_dtype, literal, norms
from opweld.opset.elementwise import widened
from opweld.opset.views import moved_axis


def _with_skip(x: Value, skip: Value, bias: Value | None) -> Value:
    return (widened(x) + widened(bias) if bias else widened(x)) + widened(skip)


def _skip_norm(
    x: Value,
    skip: Value,
    gain: Value,
    shift: Value | None,
    bias: Value | None,
    epsilon: float,
    node: Node,
    *,
    centred: bool,
) -> list[Value | None]:
    check(x.rank in (2, 3), f"takes rank 2 or 3, not {x.rank}")
    forms: list[Form] = [x.shape] if x.rank == 2 else [[(x.shape[0], 1), *x.shape[1:]], x.shape[1:]]
    row = x.shape[-1:]
    x = checked(
        x,
        skip=fits(skip, *forms),
        gamma=fits(gain, row),
        beta=fits(shift, row),
        bias=fits(bias, row),
    )
    total = _with_skip(x, opset.broadcast_to(skip, shape=x.shape), bias)
    if centred:
        shift = widened(shift or literal(0, x.dtype))
        y = opset.layer_norm(total, widened(gain), shift, axes=(-1,), eps=epsilon)
    else:
        y = opset.rms_norm(total, widened(gain), axes=(-1,), eps=epsilon)
    statistics: list[Value | None] = [None, None]
    if node.wants(1) or node.wants(2):
        statistics = [*norms.shift_and_scale(as_dtype(total, f32), (-1,), epsilon, centred=centred)]
    return [as_dtype(y, x.dtype), *statistics, as_dtype(total, x.dtype)]


@translates("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    x: Value,
    skip: Value,
    gain: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
    node: Node,
) -> list[Value | None]:
    return _skip_norm(x, skip, gain, shift, bias, epsilon, node, centred=True)


@translates("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    x: Value,
    skip: Value,
    gain: Value,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
    node: Node,
) -> list[Value | None]:
    return _skip_norm(x, skip, gain, None, bias, epsilon, node, centred=False)


@translates("com.microsoft.GroupNorm")
def group_norm(
    x: Value,
    gain: Value,
    shift: Value,
    *,
    groups: int,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Value:
    check(x.rank == 4 and activation in (0, 1), "needs rank 4, and the activation 0 or 1")
    axis = -1 if channels_last else 1
    x = checked(x, gamma=fits(gain, [x.shape[axis]]), beta=fits(shift, [x.shape[axis]]))
    y = norms.group_norm(moved_axis(x, axis, 1), gain, shift, groups, epsilon)
    return moved_axis(opset.silu(y) if activation else y, 1, axis)


@translates("com.microsoft.SkipGroupNorm")
def skip_group_norm(
    x: Value,
    gain: Value,
    shift: Value,
    skip: Value,
    bias: Value | None = None,
    *,
    groups: int,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> list[Value]:
    check(x.rank == 4, f"takes rank 4, not {x.rank}")
    axis = -1 if channels_last else 1
    x, skip = moved_axis(x, axis, -1), moved_axis(skip, axis, -1) if skip.rank == 4 else skip
    batch, *_, channels = x.shape
    forms = x.shape, [batch, 1, 1, channels], [batch, channels]
    x = checked(x, skip=fits(skip, *forms), bias=fits(bias, [channels]))
    total = _with_skip(x, opset.unsqueeze(skip, [1, 2]) if skip.rank == 2 else skip, bias)
    y = group_norm(total, gain, shift, groups=groups, activation=activation, epsilon=epsilon)
    return [moved_axis(as_dtype(each, x.dtype), -1, axis) for each in (y, total)]
