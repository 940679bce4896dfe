"""Products with weights of a few bits, and layers between quantised tensors."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from opweld import opset
from opweld.dtypes import u8
from opweld.errors import Unsupported
from opweld.formats.onnx.operators.algebra import matmul
from opweld.formats.onnx.operators.quantised import (
    dequantise_linear,
    dynamic_quantise,
    quantise_linear,
    scaled_product,
    spread,
)
from opweld.formats.onnx.operators.recurrent import lstm
from opweld.formats.onnx.translation import TRANSLATIONS, Node, translates
from opweld.ir import Value, check, count_axis
from opweld.ir.sizes import product
from opweld.opset import as_dtype, literal, narrow, reshape, swap_last, unsqueeze
from opweld.opset.quantised import dequantise, unpacked
from opweld.opset.views import moved_axis

translates("com.microsoft.QuantizeLinear")(quantise_linear)
translates("com.microsoft.DequantizeLinear")(dequantise_linear)


@translates("com.microsoft.MatMulNBits")
def matmul_few_bits(
    a: Value,
    codes: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Value:
    """`accuracy_level` only permits a less exact product."""
    if bits not in (2, 4, 8) or weight_prepacked:
        raise Unsupported("weights must have 2, 4 or 8 bits, and must not be prepacked")
    check(min(block_size, N) > 0, "the block size and N must be positive")
    blocks = -(-K // block_size)
    steps = narrow(
        unpacked(reshape(codes, shape=(N, product(codes.shape) // N)), bits),
        axis=1,
        start=0,
        count=K,
    )
    zero = literal(2 ** (bits - 1), u8)
    block = narrow(groups, axis=0, start=0, count=K) if groups else opset.iota(count=K) / block_size
    if zeros:
        zero = reshape(zeros, shape=(N, product(zeros.shape) // N))
        zero = opset.gather(unpacked(zero, bits) if zero.dtype is u8 else zero, block, axis=1)
    scale = opset.gather(reshape(scales, shape=(N, blocks)), block, axis=1)
    y = matmul(a, swap_last(dequantise(steps, scale, zero)))
    return y + bias if bias else y


@translates("com.microsoft.GatherBlockQuantized")
def gather_few_bits(
    codes: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """Only the rows that are gathered are dequantised."""
    along, blocked = (count_axis(axis, codes.rank) for axis in (gather_axis, quantize_axis))
    if along >= blocked or not codes.dtype.is_integer:
        raise Unsupported("the blocks must be of integers, along a later axis than is gathered")

    check(bits in (2, 4, 8), f"codes cannot have {bits} bits")

    def rows(table: Value) -> Value:
        picked = opset.gather(table, indices, axis=along)
        return unpacked(picked, bits) if table.dtype is u8 else picked

    steps, axis = rows(codes), blocked + indices.rank - 1
    zero = literal(2 ** (bits - 1) if codes.dtype is u8 else 0, codes.dtype)
    zero = spread(rows(zeros), steps, axis, block_size) if zeros else zero
    return dequantise(steps, spread(rows(scales), steps, axis, block_size), zero)


@translates("com.microsoft.MatMulIntegerToFloat")
def matmul_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    y = as_dtype(scaled_product(a, a_scale, a_zero, b, b_scale, b_zero), a_scale.dtype)
    return y + bias if bias else y


@translates("com.microsoft.DynamicQuantizeMatMul")
def quantise_and_matmul(
    a: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    steps, scale, zero = dynamic_quantise(a)
    return matmul_to_float(steps, b, scale, b_scale, zero, b_zero, bias)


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
    w_zero: Value,
    r_scale: Value,
    r_zero: Value,
    **attributes: Any,
) -> list[Value]:
    """The inputs and states stay floats, which is more exact than quantising them at each step."""

    def weights(steps: Value, *parameters: Value) -> Value:
        scale, zero = (unsqueeze(p, range(p.rank, 3)) for p in parameters)
        return dequantise(swap_last(steps), scale, zero)

    w, r = weights(w, w_scale, w_zero), weights(r, r_scale, r_zero)
    return lstm(x, w, r, bias, lengths, h, c, peepholes, **attributes)


@translates("com.microsoft.QGemm")
def quantised_gemm(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    bias: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    a, b = swap_last(a) if transA else a, swap_last(b) if transB else b
    y = scaled_product(a, a_scale * alpha, a_zero, b, b_scale, b_zero, bias)
    return quantise_linear(y, scale, zero) if scale else y


def _binary(name: str, function: Callable[[Value, Value], Value]) -> None:
    @translates(f"com.microsoft.QLinear{name}")
    def translate(
        a: Value,
        a_scale: Value,
        a_zero: Value | None,
        b: Value,
        b_scale: Value,
        b_zero: Value | None,
        scale: Value,
        zero: Value | None = None,
    ) -> Value:
        y = function(dequantise_linear(a, a_scale, a_zero), dequantise_linear(b, b_scale, b_zero))
        return quantise_linear(y, scale, zero or literal(0, a.dtype))


def _unary(name: str) -> None:
    @translates(f"com.microsoft.QLinear{name}")
    def translate(
        x: Value,
        x_scale: Value,
        x_zero: Value | None,
        scale: Value,
        zero: Value | None = None,
        *,
        channels_last: int = 0,
        opset: int = 13,
        node: Node,
        **attributes: Any,
    ) -> Value:
        y = dequantise_linear(moved_axis(x, -1, 1) if channels_last else x, x_scale, x_zero)
        if name == "Softmax":  # even for the opsets whose own default is 1
            attributes.setdefault("axis", -1)
        (result,) = TRANSLATIONS[name](replace(node, opset=opset), [y], attributes)
        assert isinstance(result, Value)
        y = moved_axis(result, 1, -1) if channels_last else result
        return quantise_linear(y, scale, zero or literal(0, x.dtype))


_binary("Add", opset.add)
_binary("Mul", opset.mul)
for _name in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax"):
    _unary(_name)


@translates("com.microsoft.QLinearConcat")
def quantised_concat(scale: Value, zero: Value, *triples: Value, axis: int) -> Value:
    check(triples and len(triples) % 3 == 0, "each piece needs a scale and a zero")
    pieces = map(dequantise_linear, triples[::3], triples[1::3], triples[2::3])
    return quantise_linear(opset.concat(*pieces, axis=axis), scale, zero)
