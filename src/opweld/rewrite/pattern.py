"""Patterns: small graphs, written with the ordinary operations."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from opweld.dtypes import f32
from opweld.ir import Block, Builder, Operation, TensorType, Value, check
from opweld.opset import constant

_UNTYPED = TensorType(f32, ())  # a pattern's values stand for tensors of any type
_THE_REST = "**"

PatternFunction = Callable[..., Value | Sequence[Value]]


@dataclass(frozen=True)
class Capture:
    """Stands for an attribute's value, which the match binds to `name`."""

    name: str


class _PatternBuilder(Builder):
    def lift(self, number: Any, like: Value) -> Value:
        return constant(value=number)

    def infer(self, op: Operation) -> tuple[TensorType, ...]:
        definition = op.definition
        definition.check_names(op.operands, op.attributes.keys() - {_THE_REST})
        if op.attributes.pop(_THE_REST, None):
            op.attributes = {name: Capture(name) for name in definition.defaults} | op.attributes
        return () if definition.is_structural else (_UNTYPED,)

    def check_results(self, op: Operation, inferred: tuple[TensorType, ...]) -> None:
        pass


class Pattern:
    """The graph that a function builds.

    Its positional parameters stand for values, and its keyword-only ones for attributes; passing on
    its `**keywords` captures all of an operation's attributes. A number stands for a constant with
    that one element. An attribute that is left out may be anything.
    """

    def __init__(self, function: PatternFunction) -> None:
        parameters = inspect.signature(function).parameters.values()
        inputs = [p.name for p in parameters if p.kind < p.VAR_POSITIONAL]
        captures = {p.name: Capture(p.name) for p in parameters if p.kind is p.KEYWORD_ONLY}
        if any(p.kind is p.VAR_KEYWORD for p in parameters):
            captures[_THE_REST] = Capture(_THE_REST)
        block = Block([_UNTYPED] * len(inputs))
        self.inputs = dict(zip(inputs, block.arguments, strict=True))
        for name, argument in self.inputs.items():
            argument.name = name
        _PatternBuilder(block).fill(block, lambda *values: function(*values, **captures))
        self.outputs = list(block.yielded)
        self.operations = [
            op for op in block.walk() if op.results and op.definition is not constant
        ]
        attributes = (value for op in block.walk() for value in op.attributes.values())
        self.parameters = [
            *inputs,
            *(each.name for each in attributes if isinstance(each, Capture)),
        ]
        producers = [value.producer for value in self.outputs if value.producer]
        check(0 < len(producers) == len(self.outputs), "a pattern must return operations' results")
        self.root = max(producers, key=lambda op: op.number)
        for name, argument in self.inputs.items():
            check(argument.uses, f"the pattern does not use its input {name}")
        for op in self.operations:
            check(any(result.uses for result in op.results), f"the pattern's {op.name} is unused")
