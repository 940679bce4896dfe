"""The IR's quantised operations as ONNX's. Folded or expanded, they would be written in floats."""

from collections.abc import Callable
from typing import Any

from opweld import opset
from opweld.dtypes import DType, f32, i8, i32, u8
from opweld.formats.onnx.writing.verbatim import node
from opweld.ir import Definition, Module, Operation, Shape, Value
from opweld.ir.sizes import product, symbols_in
from opweld.opset import quantised
from opweld.opset.folding import FoldingBuilder
from opweld.opset.views import flattened
from opweld.opset.windows import Ints

# The first opset that quantises to each dtype.
_SINCE = {i8: 0, u8: 0, i32: 0} | dict.fromkeys((DType.i16, DType.u16, DType.i4, DType.u4), 21)


def _varying_axes(parameter: Value) -> set[int]:
    return {axis for axis, size in enumerate(parameter.shape, -parameter.rank) if size != 1}


def _scalar(x: Value) -> Value:
    return opset.reshape(x, shape=())


def _linear(op: Operation, x: Value, scale: Value, zero_point: Value) -> Value | None:
    is_inward = op.definition is quantised.quantise
    axes, codes = _varying_axes(scale) | _varying_axes(zero_point), op.result if is_inward else x
    has_operator = scale.dtype is f32 and codes.dtype in _SINCE and zero_point.dtype is codes.dtype
    if not has_operator or len(axes) > 1 or x.shape != op.result.shape:
        return None
    if codes.dtype is i32 and (is_inward or opset.known_scalar(zero_point) != 0):
        return None
    parameters = [
        opset.broadcast_to(flattened(p), shape=(x.shape[min(axes)],)) if axes else _scalar(p)
        for p in (scale, zero_point)
    ]
    operator = "QuantizeLinear" if is_inward else "DequantizeLinear"
    along = {"axis": axes.pop() + x.rank} if axes else {}
    return node(op.result.type, operator, x, *parameters, since=_SINCE[codes.dtype], **along)


def _bytes(x: Value) -> Value:
    return opset.as_dtype(x, x.dtype.computed)


def _matmul(op: Operation, a: Value, a_zero_point: Value, b: Value, b_zero: Value) -> Value | None:
    if _varying_axes(a_zero_point) or _varying_axes(b_zero) - {-1}:
        return None
    if max(a_zero_point.rank, b_zero.rank) > max(a.rank, b.rank):
        return None
    if not _varying_axes(b_zero):
        b_zero = _scalar(b_zero)
    elif b.rank == 2:
        b_zero = flattened(b_zero)
    else:
        b_zero = opset.broadcast_to(b_zero, shape=(*b.shape[:-2], 1, b.shape[-1]))
    return node(
        op.result.type, "MatMulInteger", *map(_bytes, (a, b, _scalar(a_zero_point), b_zero))
    )


def _conv(
    op: Operation,
    x: Value,
    x_zero_point: Value,
    w: Value,
    w_zero_point: Value,
    *,
    before: Shape,
    after: Shape,
    groups: int,
    **steps: Ints,
) -> Value | None:
    if product(x_zero_point.shape) != 1 or _varying_axes(w_zero_point) - {-w.rank}:
        return None
    x, x_zero_point, pads = _bytes(x), _bytes(_scalar(x_zero_point)), (*before, *after)
    if symbols_in(pads):
        x = opset.pad(x, x_zero_point, before=(0, 0, *before), after=(0, 0, *after))
        pads = (0,) * len(pads)
    geometry: dict[str, Any] = {"pads": pads, "group": groups, **steps}

    def sums(filters: Value, *zero_point: Value) -> Value:
        operands = x, _bytes(filters), x_zero_point, *zero_point
        return node(op.result.type, "ConvInteger", *operands, **geometry)

    if product(w_zero_point.shape) == 1:
        return sums(w, _bytes(_scalar(w_zero_point)))
    # ONNX Runtime takes only one zero point, so those of the filters are subtracted afterwards.
    if (known := opset.known_array(w_zero_point)) is not None and not known.any():
        return sums(w)
    ones = opset.broadcast_to(opset.literal(1, w.dtype), shape=w.shape)
    offsets = opset.per_channel(opset.as_dtype(flattened(w_zero_point), i32), op.result)
    return sums(w) - sums(ones) * offsets


_AS_NODES: dict[Definition[...], Callable[..., Value | None]] = {
    quantised.quantise: _linear,
    quantised.dequantise: _linear,
    quantised.integer_matmul: _matmul,
    quantised.integer_conv: _conv,
}


def keep_quantised(module: Module) -> None:
    """Make a node of each operation that one can say. The others are written as their bodies."""
    for op in module.walk():
        if op.definition in _AS_NODES:
            with FoldingBuilder.at(op):
                if result := _AS_NODES[op.definition](op, *op.operands, **op.attributes):
                    op.replace_with([result])
