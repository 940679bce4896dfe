"""Creating operations."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from opweld.ir.context import BUILT_IN, active_builder
from opweld.ir.definition import Definition, Types, yield_
from opweld.ir.graph import Block, Module, Operation, Region, Value
from opweld.ir.printer import explain
from opweld.ir.requirements import Invalid, check
from opweld.ir.sizes import RunTimeFloat, Symbol, symbols_in
from opweld.ir.types import Location, TensorType


class Builder:
    """An insertion point. Inside `with builder:`, calling a definition inserts an operation."""

    def __init__(
        self, block: Block, before: Operation | None = None, location: Location | None = None
    ) -> None:
        self.block, self.before, self.location = block, before, location or Location()
        self.result_name = ""  # what errors call a result that could not be made

    @classmethod
    def at(cls, op: Operation) -> Self:
        assert op.block is not None
        return cls(op.block, op, op.location)

    def __enter__(self) -> Self:
        self._token = active_builder.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        active_builder.reset(self._token)

    def apply(
        self, definition: Definition[...], operands: Sequence[Any], attributes: dict[str, Any]
    ) -> Value:
        """The result of an operation. A number takes the dtype of the last tensor operand."""
        tensors = [operand for operand in operands if isinstance(operand, Value)]
        check(tensors or not operands, f"{definition}: no operand is a tensor")
        values = [x if isinstance(x, Value) else self.lift(x, tensors[-1]) for x in operands]
        return self.create(definition, values, attributes).result

    def lift(self, number: float | RunTimeFloat, like: Value) -> Value:
        if isinstance(number, RunTimeFloat):
            return BUILT_IN["from_sizes"](values=(number,), shape=(), dtype=like.dtype)
        dtype = like.dtype
        fits = dtype.is_float or (number % 1 == 0 and dtype.limits[0] <= number <= dtype.limits[1])
        check(fits, f"{number} cannot be an operand beside {like.type}")
        with np.errstate(over="ignore"):  # too large a float is infinite, as in arithmetic
            return BUILT_IN["constant"](value=np.array(number, dtype.numpy))

    def create(
        self,
        definition: Definition[...],
        operands: Sequence[Value],
        attributes: dict[str, Any] | None = None,
        *,
        types: Sequence[TensorType] = (),
        regions: Sequence[Region] = (),
        defines: Sequence[Symbol] = (),
    ) -> Operation:
        """Insert an operation, once its signature is checked. Its regions are checked later."""
        op = Operation(definition, operands, attributes or {}, self.location)
        self.block.insert(op, self.before)
        try:
            inferred = self.infer(op)
            op.results = tuple(Value(type, op) for type in types or inferred)
            op.defines = tuple(defines)
            self.check_results(op, inferred)
        except Invalid as reason:
            message = explain(op, str(reason), self.result_name)
            op.erase()
            raise Invalid(message) from None
        op.adopt(regions)
        return op

    def check_results(self, op: Operation, inferred: Types) -> None:
        op.definition.check_results(op, inferred)

    def infer(self, op: Operation) -> Types:
        attributes, inferred, op.requirements = op.definition.signature(op.operands, op.attributes)
        op.attributes = dict(attributes)
        return inferred

    def fill(self, block: Block, body: Callable[..., Value | Sequence[Value]]) -> Block:
        """Make `block` compute `body` of its arguments, with a builder like this one."""
        inner = copy.copy(self)
        inner.block, inner.before = block, None
        try:
            with inner:
                results = body(*block.arguments)
                inner.create(yield_, [results] if isinstance(results, Value) else results)
        except BaseException:
            block.erase()  # or its operations would stay among the users of outer values
            raise
        return block


def build_module(
    inputs: Mapping[str, TensorType],
    body: Callable[..., Value | Sequence[Value]],
    output_names: Sequence[str] = (),
    builder: type[Builder] = Builder,
) -> Module:
    """The module that computes `body` of the named inputs."""
    block = Block(inputs.values(), symbols_in([type.shape for type in inputs.values()]))
    for argument, name in zip(block.arguments, inputs, strict=True):
        argument.name = name
    builder(block).fill(block, body)
    return Module(block, tuple(output_names or (f"out{i}" for i in range(len(block.yielded)))))
