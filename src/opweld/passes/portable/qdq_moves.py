"""Rules that move bytes in place of floats, between a dequantise and a quantise."""

from collections.abc import Callable

import numpy as np

from opweld import opset
from opweld.dtypes import f32
from opweld.ir import Operation, Value
from opweld.ir.sizes import product
from opweld.opset.quantised import BYTES, dequantise, quantise
from opweld.opset.resampling import resize
from opweld.opset.taps import repeat_each
from opweld.rewrite.rules import need, rule, rules_in

_SCALES = 1e-30, 1e30  # between which no quantised value underflows or overflows
_OF_THE_FIRST = (
    *(opset.reshape, opset.transpose, opset.narrow, opset.broadcast_to),
    *(opset.gather, repeat_each, opset.max_pool),
)


def picked_from(op: Operation) -> tuple[Value, ...]:
    """The first operands, if each element of the result is one of theirs, and otherwise none.

    Such an operation commutes with any function of an element that never decreases.
    """
    if op.definition in (opset.concat, opset.pad):
        return tuple(op.operands)
    is_nearest = op.definition is resize and op.attributes["mode"] == "nearest"
    return tuple(op.operands[:1]) if is_nearest or op.definition in _OF_THE_FIRST else ()


def moved_again(op: Operation, function: Callable[[Value], Value]) -> Value:
    """The same movement, of a function of what it picks from."""
    sources = [*map(function, picked_from(op))]
    return op.definition(*sources, *op.operands[len(sources) :], **op.attributes)


def is_plain_scale(scale: Value) -> bool:
    """Whether it is a float32 constant that is positive, and neither tiny nor huge."""
    array = opset.known_array(scale) if scale.dtype is f32 else None
    return array is not None and bool(((_SCALES[0] < array) & (array < _SCALES[1])).all())


def _are_equal(a: Value, b: Value) -> bool:
    first, second = opset.known_array(a), opset.known_array(b)
    if first is None or second is None:
        return a is b
    return a.type == b.type and np.array_equal(first, second)


def _was_quantised(x: Value) -> bool:
    op = x.producer
    if op is None or op.definition is dequantise:
        return op is not None and op.operands[0].dtype in BYTES
    return len(x.uses) == 1 and any(map(_was_quantised, picked_from(op)))


@rule(
    lambda x, first_scale, first_zp, scale, zp: quantise(
        dequantise(x, first_scale, first_zp), scale, zp
    ),
    shared=True,
)
def cancel_round_trip(
    x: Value, first_scale: Value, first_zp: Value, scale: Value, zp: Value
) -> Value:
    need(x.dtype in BYTES and is_plain_scale(scale), "the floats may not hold every value")
    need(_are_equal(first_scale, scale) and _are_equal(first_zp, zp), "the parameters differ")
    return x


@rule(lambda y, scale, zp: quantise(y, scale, zp))
def quantise_before_moving(y: Value, scale: Value, zp: Value) -> Value:
    need(y.producer and picked_from(y.producer), "the operand is not moved")
    need(product(scale.shape) == product(zp.shape) == 1, "the parameters vary along an axis")
    need(zp.dtype.bits == 8 and is_plain_scale(scale), "quantising may not keep the order")
    need(_was_quantised(y), "the operand is not only moved from a quantised value")
    scale, zp = (opset.reshape(x, shape=()) for x in (scale, zp))

    def quantised(x: Value) -> Value:
        op = x.producer
        if op is None or op.definition is dequantise or not _was_quantised(x):
            return quantise(x, scale, zp)
        return moved_again(op, quantised)

    return quantised(y)


RULES = rules_in(globals())
