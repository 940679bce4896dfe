"""Layers between quantised tensors, each of which has one scale and one zero point."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from opweld import opset
from opweld.dtypes import DType
from opweld.formats.onnx.microsoft.forms import SINGLE, checked, fits, per_tensor
from opweld.formats.onnx.microsoft.layers import with_window
from opweld.formats.onnx.operators.arithmetic import leaky_relu
from opweld.formats.onnx.operators.quantised import (
    dequantise_linear,
    quantise_linear,
    quantised_conv,
)
from opweld.formats.onnx.operators.windows import geometry_of, global_average_pool
from opweld.formats.onnx.table import TRANSLATIONS, Node, OnnxTranslation, translates
from opweld.ir import Value, check
from opweld.opset import literal
from opweld.opset.channels import channels_first
from opweld.opset.elementwise import widened


def _along(x: Value, scale: Value, zero_point: Value | None, axis: int) -> Value:
    """`x`, if its parameters are for the whole of it, or for each index along the axis."""
    forms = [*SINGLE, *([[x.shape[axis]]] if -x.rank <= axis < x.rank else [])]
    return checked(x, scale=fits(scale, *forms), zero_point=fits(zero_point, *forms))


@translates("com.microsoft.QuantizeLinear")
def quantise(x: Value, scale: Value, zero_point: Value | None = None, *, axis: int = 1) -> Value:
    return quantise_linear(
        _along(x, scale, zero_point, axis), widened(scale), zero_point, axis=axis
    )


@translates("com.microsoft.DequantizeLinear")
def dequantise(x: Value, scale: Value, zero_point: Value | None = None, *, axis: int = 1) -> Value:
    return dequantise_linear(_along(x, scale, zero_point, axis), scale, zero_point, axis=axis)


def _floats(x: Value, scale: Value, zero_point: Value | None) -> Value:
    return dequantise_linear(x, per_tensor(scale), zero_point and per_tensor(zero_point))


def _quantised(y: Value, scale: Value, zero_point: Value | None, dtype: DType) -> Value:
    return quantise_linear(
        y, per_tensor(scale), per_tensor(zero_point) if zero_point else literal(0, dtype)
    )


def _binary(name: str, function: Callable[[Value, Value], Value]) -> None:
    @translates(f"com.microsoft.QLinear{name}")
    def translate(
        a: Value,
        a_scale: Value,
        a_zero_point: Value | None,
        b: Value,
        b_scale: Value,
        b_zero_point: Value | None,
        scale: Value,
        zero_point: Value | None = None,
    ) -> Value:
        y = function(_floats(a, a_scale, a_zero_point), _floats(b, b_scale, b_zero_point))
        return _quantised(y, scale, zero_point, a.dtype)


def _unary(name: str, layer: Callable[..., Value]) -> None:
    """`layer` is of the floats and the node's attributes."""
    translation = OnnxTranslation(layer)

    @translates(f"com.microsoft.QLinear{name}")
    def translate(
        x: Value,
        x_scale: Value,
        x_zero_point: Value | None,
        scale: Value,
        zero_point: Value | None = None,
        *,
        node: Node,
        **attributes: Any,
    ) -> Value:
        (y,) = translation(node, [_floats(x, x_scale, x_zero_point)], attributes)
        assert isinstance(y, Value)
        return _quantised(y, scale, zero_point, x.dtype)


def _global_average_pool(x: Value, *, channels_last: int = 0) -> Value:
    return channels_first(global_average_pool, x, channels_last)


def _pool(
    pool: Callable[..., Value], x: Value, window: Sequence[int], auto_pad: str, **attributes: Any
) -> Value:
    """ONNX Runtime rounds the size up for `ceil_mode` even if the padding is VALID."""
    if auto_pad == "VALID":
        auto_pad, attributes = "NOTSET", attributes | {"pads": ()}
    geometry = geometry_of(x, tuple(window), auto_pad=auto_pad, **attributes)
    return pool(x, window=tuple(window), **geometry)


def _average_pool(
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    channels_last: int = 0,
) -> Value:
    """Unlike AveragePool's, its `count_include_pad` counts what `ceil_mode` adds too."""
    pool = opset.padded_average_pool if count_include_pad else opset.average_pool
    geometry = {"pads": pads, "strides": strides, "ceil_mode": ceil_mode}
    return channels_first(
        lambda y: _pool(pool, y, kernel_shape, auto_pad, **geometry), x, channels_last
    )


_binary("Add", opset.add)
_binary("Mul", opset.mul)
_unary("AveragePool", _average_pool)
_unary("GlobalAveragePool", _global_average_pool)
_unary("LeakyRelu", leaky_relu)
_unary("Sigmoid", opset.sigmoid)


def _softmax_scale(scale: Value) -> Value:
    """ONNX Runtime's softmax divides the range from 0 to 1 into a whole number of parts."""
    return 1 / opset.floor(1 / scale)


@translates("com.microsoft.QLinearSoftmax")
def softmax(
    x: Value,
    x_scale: Value,
    x_zero_point: Value | None,
    scale: Value,
    zero_point: Value,
    *,
    opset: int = 13,
    axis: int = -1,
    node: Node,
) -> Value:
    scores = _floats(x, x_scale, x_zero_point)
    (y,) = TRANSLATIONS["Softmax"](replace(node, opset=opset), [scores], {"axis": axis})
    assert isinstance(y, Value)
    return _quantised(y, _softmax_scale(scale), zero_point, x.dtype)


@translates("com.microsoft.NhwcMaxPool")
def channels_last_max_pool(
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    ceil_mode: int = 0,
) -> Value:
    geometry = {"pads": pads, "strides": strides, "dilations": dilations, "ceil_mode": ceil_mode}
    return channels_first(
        lambda y: _pool(opset.max_pool, y, kernel_shape, auto_pad, **geometry), x, True
    )


@translates("com.microsoft.QLinearConv")
def conv(
    x: Value,
    x_scale: Value,
    x_zero_point: Value,
    w: Value,
    w_scale: Value,
    w_zero_point: Value,
    scale: Value,
    zero_point: Value,
    bias: Value | None = None,
    *,
    channels_last: int = 0,
    kernel_shape: Sequence[int] = (),
    **attributes: Any,
) -> Value:
    operands = (
        x_scale,
        x_zero_point,
        w,
        w_scale,
        w_zero_point,
        per_tensor(scale),
        per_tensor(zero_point),
        bias,
    )
    x = with_window(x, w, kernel_shape)
    return channels_first(lambda y: quantised_conv(y, *operands, **attributes), x, channels_last)


@translates("com.microsoft.QLinearConcat")
def concat(scale: Value, zero_point: Value, *triples: Value, axis: int) -> Value:
    check(triples and len(triples) % 3 == 0, "each piece needs a scale and a zero point")
    pieces = map(_floats, triples[::3], triples[1::3], triples[2::3])
    return _quantised(opset.concat(*pieces, axis=axis), scale, zero_point, zero_point.dtype)


@translates("com.microsoft.QLinearWhere")
def where(
    condition: Value,
    a: Value,
    a_scale: Value,
    a_zero_point: Value,
    b: Value,
    b_scale: Value,
    b_zero_point: Value,
    scale: Value,
    zero_point: Value,
) -> Value:
    y = opset.where(condition, _floats(a, a_scale, a_zero_point), _floats(b, b_scale, b_zero_point))
    return _quantised(y, scale, zero_point, zero_point.dtype)
