"""Activations, and the products and convolutions that they are fused with."""

from collections.abc import Sequence
from typing import Any

from opweld import opset
from opweld.errors import Unsupported
from opweld.formats.onnx.microsoft.forms import checked, fits, refuse
from opweld.formats.onnx.operators.algebra import gemm, matmul
from opweld.formats.onnx.operators.recurrent import activation_named
from opweld.formats.onnx.operators.windows import conv
from opweld.formats.onnx.table import translates
from opweld.ir import Value, check
from opweld.opset import as_dtype, swap_last
from opweld.opset.activations import swish
from opweld.opset.elementwise import clipped, widened
from opweld.opset.views import chunks, moved_axis

# How many of activation_params each takes.
_CONV_PARAMETERS = {"LeakyRelu": 1, "Clip": 2, "HardSigmoid": 2}
_CONV_PARAMETERS |= dict.fromkeys(("", "Relu", "Tanh", "Sigmoid", "HardSwish"), 0)


def _biased(x: Value, bias: Value | None) -> Value:
    return x + checked(bias, bias=fits(bias, x.shape[-1:])) if bias else x


@translates("com.microsoft.Gelu")
def gelu(x: Value) -> Value:
    return opset.gelu(x)


@translates("com.microsoft.BiasGelu")
def bias_gelu(x: Value, bias: Value) -> Value:
    return opset.gelu(_biased(x, bias))


@translates("com.microsoft.FastGelu")
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return opset.gelu(_biased(x, bias), approximate=True)


@translates("com.microsoft.GemmFastGelu")
def matmul_fast_gelu(x: Value, w: Value, bias: Value | None = None) -> Value:
    return fast_gelu(matmul(x, w), bias)


@translates("com.microsoft.BiasSplitGelu")
def gated_gelu(x: Value, bias: Value) -> Value:
    check(x.rank == 3, f"takes rank 3, not {x.rank}")
    half = x.shape[2] // 2
    value, gate = chunks(_biased(checked(x, bias=fits(bias, [2 * half])), bias), 2, [half, half])
    return value * opset.gelu(gate)


@translates("com.microsoft.BiasAdd")
def bias_and_skip(x: Value, bias: Value, skip: Value) -> Value:
    return _biased(checked(x, skip=fits(skip, x.shape)), bias) + skip


@translates("com.microsoft.QuickGelu")
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return swish(x, alpha)


@translates("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    check(a.rank == b.rank > 2 or not (transBatchA or transBatchB), "transBatch needs two batches")
    refuse(**{"transA with a vector on the right": transA and a.rank > b.rank == 1})

    def arranged(x: Value, transposed: int, batch_is_second: int) -> Value:
        x = moved_axis(x, 0, -2) if batch_is_second else x
        return swap_last(x) if transposed and x.rank > 1 else x

    a, b = arranged(a, transA, transBatchA), arranged(b, transB, transBatchB)
    if alpha == 1:
        return matmul(a, b)
    check(a.dtype is b.dtype, f"dtypes differ, {a.dtype.name} and {b.dtype.name}")
    return as_dtype(matmul(widened(a), widened(b)) * alpha, a.dtype)  # halves may overflow unscaled


def _activated(y: Value, name: str, parameters: Sequence[float | None]) -> Value:
    """A parameter that is None has its default."""
    given = [[] if each is None else [each] for each in parameters]
    return activation_named(name, list(map(iter, given)))(y) if name else y


@translates("com.microsoft.FusedConv")
def fused_conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Value:
    if (count := _CONV_PARAMETERS.get(activation)) is None:
        raise Unsupported(f"the activation {activation} is not supported")
    check(count in (0, len(activation_params)), f"{activation} takes {count} activation_params")
    y = conv(x, w, bias, **attributes)
    if residual:
        y += checked(residual, Z=fits(residual, y.shape))
    if activation == "Clip":
        return clipped(y, *activation_params)
    if activation == "HardSwish":
        return opset.hard_swish(y)
    return _activated(y, activation, activation_params)


@translates("com.microsoft.NhwcConv")
def channels_last_conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    **attributes: Any,
) -> Value:
    """The filters have their channels last too."""
    x, w = moved_axis(x, -1, 1), moved_axis(w, -1, 1)
    return moved_axis(conv(x, w, bias, **attributes), 1, -1)


@translates("com.microsoft.FusedGemm")
def fused_gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Value:
    check(a.rank == b.rank == 2, "takes two matrices")
    sizes = (a.shape[bool(transA)], 1), (b.shape[not transB], 1)
    a = checked(a, C=fits(c, [], sizes[1:], sizes))
    y = gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    second = activation_gamma if activation == "Selu" else activation_beta
    return _activated(y, activation, [activation_alpha, second])
