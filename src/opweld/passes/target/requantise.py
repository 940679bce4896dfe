"""Reducing what follows a quantised layer to one short step, from its sums to the next bytes.

The bias joins the integer sums, the scales become one factor, and Relu and Clip narrow the range.
Other arithmetic between a dequantise and a quantise, such as a residual add, keeps its rounding.
"""

import numpy as np

from opweld import opset
from opweld.dtypes import Array, DType, f32, i8, i32, u8
from opweld.ir import Module, Value
from opweld.ir.sizes import product
from opweld.opset import as_dtype, constant, packed, quantised
from opweld.opset.folding import FoldingBuilder, evaluate
from opweld.opset.quantised import dequantise, quantise
from opweld.passes.portable.qdq_moves import is_plain_scale, moved_again, picked_from
from opweld.passes.portable.simplify import remove_dead_code
from opweld.passes.target.tabulating import tabulate
from opweld.rewrite.driver import apply_rules
from opweld.rewrite.log import Log
from opweld.rewrite.rules import need, rule

_PRODUCTS = (quantised.integer_conv, quantised.integer_matmul)
_ZERO_POINTS = {dequantise: 2, **dict.fromkeys(_PRODUCTS, 1)}  # where the first operand's is
_MOST_AVERAGED = 2**24 // 255  # bytes that a float32 sums exactly
_CLOSE = 2.0**-22  # a few roundings of a float32


def requantise(module: Module, log: Log, activations: DType) -> None:
    """`activations` are the bytes that the target's products take."""
    definitions = {op.definition for op in module.walk()}
    if not definitions.isdisjoint(_PRODUCTS):
        _store_as(activations, module)
    if not definitions.isdisjoint((quantise, dequantise)):
        tabulate(module, log)
        remove_dead_code(module)
        apply_rules(module, log, [round_once, pass_scales])


def _store_as(dtype: DType, module: Module) -> None:
    """Give each activation of the other signedness a twin, and let its users read that instead."""
    other = i8 if dtype is u8 else u8
    twins: dict[Value, Value] = {}

    def flipped(x: Value) -> Value:
        shift = int(x.dtype.limits[0] - (to := dtype if x.dtype is other else other).limits[0])
        return twins.get(x) or as_dtype(as_dtype(x, i32) - shift, to)

    for op in list(module.walk()):
        with FoldingBuilder.at(op):
            if op.definition in _ZERO_POINTS and op.operands[0] in twins:
                for place in (0, _ZERO_POINTS[op.definition]):
                    op.set_operand(place, flipped(op.operands[place]))
                continue
            if op.definition is quantise and op.result.dtype is other:
                if opset.is_fixed(op.result):
                    continue
                twin = quantise(op.operands[0], op.operands[1], flipped(op.operands[2]))
            elif any(x in twins for x in picked_from(op)):
                twin = moved_again(op, flipped)
            else:
                continue
            op.result.replace_with(original := flipped(twin))
            twins[original] = twin
    remove_dead_code(module)


def _argument(array: Array, dtype: DType) -> Value:
    """A constant that is not part of a kernel's code, so that layers can share the kernel."""
    return constant(value=np.atleast_1d(array).astype(dtype.numpy))


def _known_operand(y: Value, *definitions: object) -> tuple[Value, Array] | None:
    """If one of these operations gives `y` from a value of its shape and a weight: those two."""
    op = y.producer
    if op is None or op.definition not in definitions:
        return None
    for x, weight in (op.operands, op.operands[::-1]):
        if x.shape == y.shape and opset.is_fixed(weight) and not opset.is_fixed(x):
            array = evaluate(weight)
            if array is not None and op.definition is opset.bias_add:
                array = array.reshape(-1, *(1,) * (y.rank - 2))
            return None if array is None else (x, array)
    return None


def _unclipped(y: Value, scale: Array, low: Array, high: Array) -> tuple[Value, Array, Array]:
    """`y` without its last clips, which narrow the range of its steps instead."""
    op = y.producer
    if op and op.definition is opset.relu:
        return _unclipped(op.operands[0], scale, np.clip(0, low, high), high)
    found = _known_operand(y, opset.maximum, opset.minimum)
    if op is None or found is None or np.isnan(found[1]).any():
        return y, low, high
    steps = np.clip(np.rint(found[1] / scale), low, high)
    limits = (steps, high) if op.definition is opset.maximum else (low, steps)
    return _unclipped(found[0], scale, *limits)


def _are_sums(x: Value) -> bool:
    """Whether they come from an integer product, which may have a bias."""
    terms = x.producer.operands if x.producer and x.producer.definition is opset.add else [x]
    return any(term.producer and term.producer.definition in _PRODUCTS for term in terms)


def _largest_sum(sums: Value) -> float:
    op = sums.producer
    if op is None or op.definition not in _PRODUCTS:
        return np.inf
    x, _, w, _ = op.operands
    depth = x.shape[-1] if op.definition is quantised.integer_matmul else product(w.shape[1:])
    return depth * 255**2 if isinstance(depth, int) else np.inf


def _scaled_sums(y: Value, scale: Array) -> Value | None:
    """`y / scale`, if `y` is integer sums times some factors, plus a bias."""
    y, bias = _known_operand(y, opset.add, opset.bias_add) or (y, np.zeros(()))
    factor = np.ones(())
    while found := _known_operand(y, opset.mul):
        y, factor = found[0], factor * found[1]
    op = y.producer
    if op is None or op.definition is not opset.cast or not _are_sums(op.operands[0]):
        return None
    (sums,), whole = op.operands, np.rint(bias / factor)
    multiplier, shift = factor / scale, bias.astype(np.float64) / scale
    if not (np.abs(multiplier) < 2**64).all() or not (np.abs(shift) < 2**64).all():
        return None
    fits = (np.abs(whole) + _largest_sum(sums) < 2**31).all()
    if fits and (np.abs(whole * factor - bias) <= _CLOSE * np.abs(bias)).all():
        sums, shift = sums + _argument(whole, i32) if bias.any() else sums, np.zeros(())
    steps = as_dtype(sums, f32) * _argument(multiplier, f32)
    return steps + _argument(shift, f32) if shift.any() else steps


def _averaged_bytes(y: Value) -> Value | None:
    """`y`, if it is a pool of dequantised bytes, as one that reads the bytes."""
    op = y.producer
    if op and op.definition is opset.padded_average_pool:
        op = opset.padded_average_pool.expand(op.operands, op.attributes).producer
    if op is None or op.definition is not opset.average_pool:
        return None
    source, padding = op.operands[0].producer, None
    if source and source.definition is opset.pad and opset.known_scalar(source.operands[1]) == 0:
        padding, source = source.attributes, source.operands[0].producer
    if source is None or source.definition is not dequantise:
        return None
    x, scale, zp = source.operands
    is_short = np.prod(op.attributes["window"]) <= _MOST_AVERAGED
    if x.dtype not in (i8, u8) or {*scale.shape, *zp.shape} - {1} or not is_short:
        return None
    x = opset.pad(x, opset.reshape(zp, shape=()), **padding) if padding else x
    scale, zp = (opset.reshape(each, shape=(1,)) for each in (scale, zp))
    return (packed.byte_average_pool(x, **op.attributes) - as_dtype(zp, f32)) * scale


@rule(lambda y, scale, zp: quantise(y, scale, zp))
def round_once(y: Value, scale: Value, zp: Value) -> Value:
    step, zero = opset.known_array(scale), opset.known_array(zp)
    need(zp.dtype in (i8, u8) and y.rank and not opset.is_fixed(y), "it is not an activation")
    need(is_plain_scale(scale) and zero is not None, "the parameters are not plain constants")
    assert step is not None and zero is not None
    with np.errstate(all="ignore"):
        y, low, high = _unclipped(y, step, *(n - zero.astype(float) for n in zp.dtype.limits))
        steps = _scaled_sums(y, step) or (_averaged_bytes(y) or y) / _argument(step, f32)
    whole = quantised.nearest_within(steps, _argument(low, f32), _argument(high, f32))
    return as_dtype(whole + _argument(zero, i32) if zero.any() else whole, zp.dtype)


@rule(lambda x, scale, zp: dequantise(x, scale, zp))
def pass_scales(x: Value, scale: Value, zp: Value) -> Value:
    """Scalars of rank 0 are part of the kernel's code, where a zero point of 0 costs nothing."""
    need(x.rank and not opset.is_fixed(x) and scale.rank == zp.rank == 0, "they are arguments")
    zp = zp if opset.known_scalar(zp) == 0 else opset.reshape(zp, shape=(1,))
    return dequantise(x, opset.reshape(scale, shape=(1,)), zp)
