"""Replacing costly functions from one byte to another with tables of their 256 results.

A quantised GELU, SiLU or hard swish is a dozen operations, with a rounding between each two.
"""

from typing import NamedTuple

import numpy as np

from opweld import opset
from opweld.dtypes import i8, u8
from opweld.ir import Composite, Module, Operation, Trait, Value
from opweld.kernels.core.registry import find
from opweld.opset.folding import FoldingBuilder, evaluate
from opweld.opset.quantised import dequantise, look_up, quantise
from opweld.rewrite.log import Log

_LOOK_UP, _ACTIVATION = 16, 10  # cycles for each vector, at most and roughly
_MOST_STEPS = 64


class _Function(NamedTuple):
    """The element-wise operations, in order, that compute a value from bytes and scalars alone."""

    source: Value
    steps: dict[Operation, None]


def tabulate(module: Module, log: Log) -> None:
    functions: dict[Value, _Function] = {}
    for op in module.walk():
        if function := _function_of(op, functions):
            functions[op.result] = function
    for y, function in reversed(functions.items()):  # the longest first
        *_, op = function.steps
        is_bytes = op.definition is quantise and y.dtype in (i8, u8)
        if y.uses and is_bytes and sum(map(_cost, function.steps)) > _LOOK_UP and not log.is_full:
            with FoldingBuilder.at(op):
                if opset.is_constant(table := _table(function)):
                    y.replace_with(look_up(function.source, table))
                    log.add("tabulate", [x.name for x in function.steps], ["look_up"], op.location)
        if not y.uses:
            op.erase()


def _function_of(op: Operation, known: dict[Value, _Function]) -> _Function | None:
    traits = op.definition
    if not traits.has(Trait.ELEMENTWISE) or traits.has(Trait.MAY_FAULT | Trait.PYTHON):
        return None
    varying = [x for x in op.operands if not (set(x.shape) <= {1} and opset.is_fixed(x))]
    if op.definition is dequantise and varying == [x := op.operands[0]] and x not in known:
        is_bytes = x.dtype in (i8, u8) and x.shape == op.result.shape and not opset.is_fixed(x)
        return _Function(x, {op: None}) if is_bytes else None
    parts = [known[x] for x in varying if x in known]
    if len(parts) < len(varying) or len({part.source for part in parts}) != 1:
        return None
    steps = dict.fromkeys([*(step for part in parts for step in part.steps), op])
    is_fit = op.result.shape == parts[0].source.shape and len(steps) <= _MOST_STEPS
    return _Function(parts[0].source, steps) if is_fit else None


def _cost(op: Operation) -> int:
    if kernel := find(op):
        return kernel.cost
    return (
        _ACTIVATION
        if isinstance(op.definition, Composite) and op.definition is not opset.relu
        else 1
    )


def _table(function: _Function) -> Value:
    """The builder folds each step, so the reference computes it."""
    every = np.arange(256, dtype=np.uint8).view(function.source.dtype.numpy)
    results = {function.source: (result := opset.constant(value=every))}
    for op in function.steps:
        operands = [results.get(x) or _scalar(x) for x in op.operands]
        results[op.result] = result = op.definition(*operands, **op.attributes)
    return result


def _scalar(x: Value) -> Value:
    array = evaluate(x)
    return opset.reshape(x if array is None else opset.constant(value=np.array(array)), shape=())
