"""Evaluating at compile time what is small and known: constants, and arithmetic on shapes.

Large constant expressions, such as packed weights, are left to the native prepare step.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opweld.dtypes import Array, i32, i64
from opweld.errors import Error
from opweld.ir import Builder, Definition, Operation, Size, Trait, Value
from opweld.ir.sizes import at_most, greatest, least, product
from opweld.opset import elementwise as e
from opweld.opset.indexing import concat, gather
from opweld.opset.interpreter import Interpreter
from opweld.opset.quantised import dequantise
from opweld.opset.reductions import reduce_prod
from opweld.opset.sources import constant, from_sizes, known_array, known_sizes, tensor_of
from opweld.opset.views import broadcast_to, reshape

_LARGEST = 256  # elements
_WIDEST = 1 << 16  # of an empty tensor's other axes


class _Undecided(Exception):
    """The result depends on the values of symbols."""


def _less(a: Size, b: Size) -> bool:
    if at_most(a + 1, b) or at_most(b, a):
        return not at_most(b, a)
    raise _Undecided


def _equal(a: Size, b: Size) -> bool:
    if a == b or at_most(a + 1, b) or at_most(b + 1, a):
        return a == b
    raise _Undecided


def _divide(a: Size, b: Size) -> Size:
    if at_most(0, a) and at_most(1, b):  # where rounding down is rounding toward zero
        return a // b
    raise _Undecided


def _each(function: Callable[..., Any], arity: int = 2) -> Callable[..., Any]:
    return lambda *arrays, **_: np.frompyfunc(function, arity, 1)(*arrays)


_ON_SIZES: dict[Definition[...], Callable[..., Any] | None] = {
    e.add: _each(operator.add),
    e.sub: _each(operator.sub),
    e.mul: _each(operator.mul),
    e.div: _each(_divide),
    e.neg: _each(operator.neg, 1),
    e.minimum: _each(least),
    e.maximum: _each(greatest),
    e.equal: _each(_equal),
    e.less: _each(_less),
    e.less_equal: _each(lambda a, b: not _less(b, a)),
    e.where: _each(lambda condition, a, b: b if _equal(condition, 0) else a, 3),
    e.cast: lambda x, *, to: x,
    reduce_prod: lambda x, *, axes: np.prod(x, axes, keepdims=True),
    concat: concat.reference,
    gather: gather.reference,
}


def _is_small(value: Value) -> bool:
    count = product(value.shape)
    return isinstance(count, int) and count <= _LARGEST and _extent(value.shape) <= _WIDEST


def _extent(numbers: object) -> int:
    items = numbers if isinstance(numbers, tuple) else ()
    return math.prod(abs(n) for n in items if isinstance(n, int) and n)


def _is_cheap(op: Operation) -> bool:
    """A vast window, with as much padding, takes and gives small tensors."""
    is_free = op.definition.has(Trait.VIEW) or not op.operands
    is_narrow = is_free or all(_extent(each) <= _LARGEST for each in op.attributes.values())
    return is_narrow and all(map(_is_small, (*op.operands, op.result)))


def fold(op: Operation) -> Value | None:
    """Build a `constant` or `from_sizes` that equals the operation's result, if there is one."""
    if op.definition is constant or op.definition.is_structural or len(op.results) > 1:
        return None
    if not all(x.producer and x.producer.definition in (constant, from_sizes) for x in op.operands):
        return None
    if op.definition is broadcast_to and op.result.dtype.is_float and op.result.rank > 1:
        return None  # rules would no longer see the number that it repeats
    if op.definition is dequantise and op.result.rank > 1:
        return None  # nor that a small layer's weights are quantised
    if op.symbols or not _is_cheap(op):
        return None
    arrays = [known_array(operand) for operand in op.operands]
    try:
        if all(array is not None for array in arrays):
            (result,) = Interpreter().operation(op, [a for a in arrays if a is not None])
            return constant(value=np.array(result))
        return _fold_sizes(op)
    except (Error, _Undecided):
        return None  # a fault is left for the run, which may never reach it


def evaluate(x: Value, steps: int = 1024) -> Array | None:
    """The contents of a weight, if they are a few steps of arithmetic away from constants."""
    op = x.producer
    if op is None or op.definition is constant:
        return known_array(x)
    if steps <= 0 or op.symbols or not op.definition.has(Trait.VIEW | Trait.ELEMENTWISE):
        return None
    operands = [evaluate(operand, steps * 3 // 4 // len(op.operands)) for operand in op.operands]
    arrays = [array for array in operands if array is not None]
    if len(arrays) < len(operands) or _extent(x.shape) > sum(a.size for a in arrays) + _WIDEST:
        return None
    try:
        return Interpreter().operation(op, arrays)[0]
    except Error:
        return None


def _fold_sizes(op: Operation) -> Value | None:
    definition = op.definition
    function = definition.reference if definition.has(Trait.VIEW) else _ON_SIZES.get(definition)
    operands: list[Array | None] = [known_sizes(operand) for operand in op.operands]
    if function is None or any(operand is None for operand in operands):
        return None
    if definition is gather and known_array(op.operands[1]) is None:
        return None
    items = np.array(function(*operands, **op.attributes), object)
    # Sizes are taken to fit 32 bits when a model casts them so; narrower types really wrap.
    if op.result.dtype in (i32, i64) or all(isinstance(item, int) for item in items.flat):
        return tensor_of(items, op.result.dtype)
    if definition is e.cast and op.result.dtype.is_float:
        return from_sizes(values=tuple(items.flat), shape=items.shape, dtype=op.result.dtype)
    return None


class FoldingBuilder(Builder):
    """Folds each operation as it is built, so that a front end sees shape arithmetic as sizes."""

    def apply(
        self, definition: Definition[...], operands: Sequence[Any], attributes: dict[str, Any]
    ) -> Value:
        value = super().apply(definition, operands, attributes)
        assert value.producer is not None
        idle = definition in (reshape, broadcast_to) and operands[0].type == value.type
        folded = operands[0] if idle else fold(value.producer)
        if folded is None:
            return value
        value.producer.erase()
        return folded
