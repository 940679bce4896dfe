"""Layers between quantised tensors, each of which has one scale and one zero point."""

from collections.abc import Callable
from typing import Any

from opweld import opset
from opweld.dtypes import DType
from opweld.formats.onnx.microsoft.forms import SINGLE, checked, fits, per_tensor, refuse
from opweld.formats.onnx.operators.arithmetic import leaky_relu, softmax_axes
from opweld.formats.onnx.operators.quantised import (
    dequantise_linear,
    quantise_linear,
    quantised_conv,
)
from opweld.formats.onnx.operators.windows import global_average_pool, pool_geometry
from opweld.formats.onnx.table import Node, OnnxTranslation, translates
from opweld.ir import Value, check
from opweld.opset import floor, literal, softmax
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


def _pool(pool: Callable[..., Value], x: Value, channels_last: int, /, **attributes: Any) -> Value:
    """ONNX Runtime rounds the size up for `ceil_mode` even if the padding is VALID."""
    if attributes.get("auto_pad") == "VALID":
        attributes |= {"auto_pad": "NOTSET", "pads": ()}
    return channels_first(lambda y: pool(y, **pool_geometry(y, **attributes)), x, channels_last)


def _average_pool(
    x: Value, *, count_include_pad: int = 0, channels_last: int = 0, **attributes: Any
) -> Value:
    """Unlike AveragePool's, its `count_include_pad` counts what `ceil_mode` adds too."""
    refuse(**{"the attribute dilations": "dilations" in attributes})
    pool = opset.padded_average_pool if count_include_pad else opset.average_pool
    return _pool(pool, x, channels_last, **attributes)


_binary("Add", opset.add)
_binary("Mul", opset.mul)
_unary("AveragePool", _average_pool)
_unary("GlobalAveragePool", _global_average_pool)
_unary("LeakyRelu", leaky_relu)
_unary("Sigmoid", opset.sigmoid)


@translates("com.microsoft.QLinearSoftmax")
def quantised_softmax(
    x: Value,
    x_scale: Value,
    x_zero_point: Value | None,
    scale: Value,
    zero_point: Value,
    *,
    opset: int = 13,
    axis: int = -1,
) -> Value:
    """ONNX Runtime divides the range from 0 to 1 into a whole number of parts."""
    y = softmax(_floats(x, x_scale, x_zero_point), axes=softmax_axes(x, axis, opset))
    return _quantised(y, 1 / floor(1 / scale), zero_point, x.dtype)


@translates("com.microsoft.NhwcMaxPool")
def channels_last_max_pool(x: Value, **attributes: Any) -> Value:
    return _pool(opset.max_pool, x, True, **attributes)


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
