"""Patterns: small graphs, written with the ordinary operations."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from opweld.dtypes import f32
from opweld.ir import Block, Builder, Definition, Operation, TensorType, Value
from opweld.opset import constant

_UNTYPED = TensorType(f32, ())  # a pattern's values stand for tensors of any type
_THE_REST = "**"


@dataclass(frozen=True)
class Capture:
    """Stands for an attribute's value, which the match binds to `name`."""

    name: str


class _PatternBuilder(Builder):
    def apply(
        self, definition: Definition[...], operands: Sequence[Any], attributes: dict[str, Any]
    ) -> Value:
        values = [x if isinstance(x, Value) else constant(value=x) for x in operands]
        if attributes.pop(_THE_REST, None):
            attributes = {name: Capture(name) for name in definition.defaults} | attributes
        op = Operation(definition, values, attributes, self.location)
        op.results = (Value(_UNTYPED, op),)
        self.block.insert(op)
        return op.result


class Pattern:
    """The graph that a function builds.

    Its positional parameters stand for values, and its keyword-only ones for attributes; passing on
    its `**keywords` captures all of an operation's attributes. A number stands for a constant with
    that one element. An attribute that is left out may be anything.
    """

    def __init__(self, function: Callable[..., Value]) -> None:
        parameters = inspect.signature(function).parameters.values()
        inputs = [p.name for p in parameters if p.kind < p.VAR_POSITIONAL]
        captures = {p.name: Capture(p.name) for p in parameters if p.kind is p.KEYWORD_ONLY}
        if any(p.kind is p.VAR_KEYWORD for p in parameters):
            captures[_THE_REST] = Capture(_THE_REST)
        self.block = Block([_UNTYPED] * len(inputs))
        for argument, name in zip(self.block.arguments, inputs, strict=True):
            argument.name = name
        with _PatternBuilder(self.block):
            root = function(*self.block.arguments, **captures).producer
        assert root is not None, "a pattern needs at least one operation"
        self.root: Operation = root
