"""Layers whose weights are bytes."""

from typing import Any

from opweld.dtypes import f32
from opweld.formats.onnx.microsoft.forms import (
    SINGLE,
    Form,
    Need,
    checked,
    fits,
    per_tensor,
    together,
)
from opweld.formats.onnx.operators.quantised import (
    dynamic_quantise,
    matmul_integer,
    quantise_linear,
    scaled_product,
)
from opweld.formats.onnx.operators.recurrent import lstm
from opweld.formats.onnx.table import translates
from opweld.ir import Value, check
from opweld.ir.sizes import greatest, least, product
from opweld.opset import as_dtype, reshape, swap_last, unsqueeze
from opweld.opset.quantised import dequantise
from opweld.opset.views import flattened, with_size


def _by_column(b: Value) -> list[Form]:
    """The shapes of a parameter of the right operand: one number, or one for each column."""
    if b.rank < 2:
        return [*SINGLE]
    return [*SINGLE, *[b.shape[1:]] * (b.rank == 2), with_size(b.shape, b.rank - 2, 1)]


@translates("com.microsoft.MatMulIntegerToFloat")
def matmul_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero_point: Value | None = None,
    b_zero_point: Value | None = None,
    bias: Value | None = None,
) -> Value:
    """The scales come in either order, and each broadcasts to the product, as in a `Mul`."""
    check(a.rank and b.rank, "cannot multiply a scalar")
    bias = bias and flattened(bias)  # the optimiser leaves its axes of size 1 on it
    columns = b.shape[-1] if b.rank > 1 else 1
    a = checked(a, b_zero_point=fits(b_zero_point, *_by_column(b)), bias=fits(bias, [columns]))
    if bias:  # ONNX Runtime applies any other scale after the bias
        orders = (a_scale, b_scale), (b_scale, a_scale)
        margins = (
            least(fits(x, *SINGLE).margin, fits(y, *_by_column(b)).margin) for x, y in orders
        )
        words = "is only supported beside one scale for A, and one for B or each of its columns"
        a = checked(a, bias=Need(greatest(*margins), words))
    sums = matmul_integer(
        a, b, a_zero_point and per_tensor(a_zero_point, "a_zero_point"), b_zero_point
    )
    sizes = [(size, 1) for size in sums.shape]

    def factor(scale: Value) -> Value:
        if product(scale.shape) == 1:
            return as_dtype(reshape(scale, shape=()), f32)
        forms = (sizes[axis:] for axis in range(sums.rank))
        return as_dtype(checked(scale, **{"a scale": fits(scale, [1], *forms)}), f32)

    y = as_dtype(sums, f32) * (factor(a_scale) * factor(b_scale))
    if bias:
        y += as_dtype(bias if b.rank > 1 else per_tensor(bias), f32)
    return as_dtype(y, a_scale.dtype)


@translates("com.microsoft.DynamicQuantizeMatMul")
def quantise_and_matmul(
    a: Value, b: Value, b_scale: Value, b_zero_point: Value | None = None, bias: Value | None = None
) -> Value:
    quantised, scale, zero_point = dynamic_quantise(a)
    return matmul_to_float(quantised, b, scale, b_scale, zero_point, b_zero_point, bias)


@translates("com.microsoft.DynamicQuantizeLSTM")
def lstm_of_bytes(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None,
    lengths: Value | None,
    h: Value | None,
    c: Value | None,
    peepholes: Value | None,
    w_scale: Value,
    w_zero_point: Value,
    r_scale: Value,
    r_zero_point: Value,
    **attributes: Any,
) -> list[Value]:
    """The inputs and states stay floats, which is more exact than quantising them at each step."""

    def weights(quantised: Value, *parameters: Value) -> Value:
        check(quantised.rank == 3, f"needs weights of rank 3, not {quantised.rank}")
        forms = quantised.shape[:1], quantised.shape[::2]
        parameters = tuple(
            checked(p, **{"a scale or zero point": fits(p, *forms)}) for p in parameters
        )
        scale, zero_point = (unsqueeze(p, range(p.rank, 3)) for p in parameters)
        return dequantise(swap_last(quantised), scale, zero_point)

    w, r = weights(w, w_scale, w_zero_point), weights(r, r_scale, r_zero_point)
    return lstm(x, w, r, bias, lengths, h, c, peepholes, **attributes)


@translates("com.microsoft.QGemm")
def quantised_gemm(
    a: Value,
    a_scale: Value,
    a_zero_point: Value,
    b: Value,
    b_scale: Value,
    b_zero_point: Value,
    bias: Value | None = None,
    scale: Value | None = None,
    zero_point: Value | None = None,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    check(a.rank == b.rank == 2, "takes two matrices")
    together(y_scale=scale, y_zero_point=zero_point)
    a, b = swap_last(a) if transA else a, swap_last(b) if transB else b
    sizes = (a.shape[0], 1), (b.shape[1], 1)
    a = checked(
        a,
        b_scale=fits(b_scale, [], sizes[1:]),
        b_zero_point=fits(b_zero_point, [], sizes[1:]),
        C=fits(bias, [], sizes[1:], sizes),
    )
    y = scaled_product(
        a, per_tensor(a_scale) * alpha, per_tensor(a_zero_point), b, b_scale, b_zero_point, bias
    )
    return (
        quantise_linear(y, per_tensor(scale), per_tensor(zero_point)) if scale and zero_point else y
    )
