"""Matrix products, convolution, pooling and normalisation."""

from collections.abc import Sequence
from typing import Any

from opweld import opset
from opweld.dtypes import boolean
from opweld.errors import Unsupported
from opweld.formats.onnx.tensors import dtype_of
from opweld.formats.onnx.translation import Node, translates
from opweld.ir import Shape, Size, Value, check, count_axis
from opweld.ir.sizes import ceil_div, greatest
from opweld.opset import as_dtype, literal, mean, swap_last
from opweld.opset.windows import padding_for_ceil


@translates("MatMul")
def matmul(a: Value, b: Value) -> Value:
    """A vector is a row on the left and a column on the right, and the result loses that axis."""
    left = opset.unsqueeze(a, [0]) if a.rank == 1 else a
    right = opset.unsqueeze(b, [1]) if b.rank == 1 else b
    dropped = [-2] * (a.rank == 1) + [-1] * (b.rank == 1)
    return opset.squeeze(left @ right, dropped) if dropped else left @ right


@translates("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    if not a.dtype.is_float and (alpha % 1 or beta % 1):
        raise Unsupported("integers cannot be scaled by a fraction")
    y = matmul(swap_last(a) if transA and a.rank > 1 else a, swap_last(b) if transB else b)
    y = y if alpha == 1 else y * alpha
    return y if c is None or beta == 0 else y + (c if beta == 1 else c * beta)


def _geometry(
    x: Value,
    window: Shape,
    *,
    auto_pad: str = "NOTSET",
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    ceil_mode: int = 0,
    **unknown: object,
) -> dict[str, Any]:
    """The attributes of our windowed operations. `ceil_mode` becomes more padding."""
    for name in unknown:
        raise Unsupported(f"the attribute {name} is not supported")
    axes = x.rank - 2
    strides, dilations = tuple(strides or [1] * axes), tuple(dilations or [1] * axes)
    widths = list[Size](pads if pads and auto_pad == "NOTSET" else [0] * 2 * axes)
    lengths = {len(window), len(strides), len(dilations), len(widths) / 2}
    check(lengths == {axes}, f"its attributes do not fit an input of rank {x.rank}")
    check(auto_pad in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"), f"no auto_pad is {auto_pad}")
    before, after = widths[:axes], widths[axes:]
    for i, (size, stride) in enumerate(zip(x.shape[2:], strides, strict=True)):
        reach = (window[i] - 1) * dilations[i] + 1
        if auto_pad.startswith("SAME"):
            total = greatest((ceil_div(size, stride) - 1) * stride + reach - size, 0)
            before[i] = (total + (auto_pad == "SAME_LOWER")) // 2
            after[i] = total - before[i]
        elif ceil_mode and auto_pad == "NOTSET":
            after[i] = padding_for_ceil(size, reach, stride, before[i], after[i])
    return {
        "strides": strides,
        "dilations": dilations,
        "before": tuple(before),
        "after": tuple(after),
    }


@translates("Conv")
def conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    **attributes: Any,
) -> Value:
    y = opset.conv(x, w, groups=group, **_geometry(x, w.shape[2:], **attributes))
    return y if bias is None else opset.bias_add(y, bias)


@translates("ConvTranspose")
def conv_transpose(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    **attributes: Any,
) -> Value:
    geometry = _geometry(x, w.shape[2:], **attributes)
    axes = x.rank - 2
    extra, wanted = output_padding or [0] * axes, output_shape[-axes:]
    check(len(extra) == axes and len(wanted) in (0, axes), f"needs {axes} spatial axes throughout")
    before, after = list(geometry["before"]), list(geometry["after"])
    for i, (size, stride) in enumerate(zip(x.shape[2:], geometry["strides"], strict=True)):
        if wanted or auto_pad.startswith("SAME"):
            full = (size - 1) * stride + (w.shape[i + 2] - 1) * geometry["dilations"][i] + 1
            total = full + extra[i] - (wanted[i] if wanted else size * stride)
            before[i] = greatest(total + (auto_pad != "SAME_UPPER"), 0) // 2
            after[i] = total - before[i]
        after[i] -= extra[i]
    geometry |= {"before": tuple(before), "after": tuple(after)}
    y = opset.conv_transpose(x, w, groups=group, **geometry)
    return y if bias is None else opset.bias_add(y, bias)


@translates("MaxPool")
def max_pool(
    x: Value, *, kernel_shape: Sequence[int], storage_order: int = 0, **attributes: Any
) -> Value:
    window = tuple(kernel_shape)
    return opset.max_pool(x, window=window, **_geometry(x, window, **attributes))


@translates("AveragePool")
def average_pool(
    x: Value, *, kernel_shape: Sequence[int], count_include_pad: int = 0, **attributes: Any
) -> Value:
    window = tuple(kernel_shape)
    if not count_include_pad:
        return opset.average_pool(x, window=window, **_geometry(x, window, **attributes))
    ceil = bool(attributes.pop("ceil_mode", 0)) and attributes.get("auto_pad", "NOTSET") == "NOTSET"
    return opset.padded_average_pool(
        x, window=window, ceil=ceil, **_geometry(x, window, **attributes)
    )


@translates("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return mean(x, axes=tuple(range(2, x.rank)))


@translates("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return opset.reduce_max(x, axes=tuple(range(2, x.rank)))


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
) -> Value:
    if training_mode or not spatial:
        raise Unsupported("only inference with per-channel statistics is supported")
    gain, bias, average, variance = (as_dtype(v, x.dtype) for v in (gain, bias, average, variance))
    return opset.batch_norm(x, gain, bias, average, variance, eps=epsilon)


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
        wide = as_dtype(x, dtype_of(stash_type))
        centred = wide - mean(wide, axes=axes)
        results += [
            mean(wide, axes=axes),
            1 / opset.sqrt(mean(centred * centred, axes=axes) + epsilon),
        ]
    return results


@translates("RMSNormalization")
def rms_norm(
    x: Value, gain: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    axes = tuple(range(count_axis(axis, x.rank), x.rank))
    return opset.rms_norm(as_dtype(x, gain.dtype), gain, axes=axes, eps=epsilon)


@translates("Dropout")
def dropout(
    x: Value,
    ratio: Value | float | None = None,
    training: Value | None = None,
    *,
    seed: int = 0,
    node: Node,
) -> list[Value]:
    if training is not None and opset.known_scalar(training) != 0:
        raise Unsupported("only inference is supported")
    kept = literal(1, boolean if node.opset >= 10 else x.dtype)
    return [x, opset.broadcast_to(kept, shape=x.shape)]
