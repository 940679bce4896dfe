"""The reference interpreter: slow, plain NumPy that says what a module means.

It serves tests, constant folding and checks. Compiled models never call it.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from opweld.dtypes import Array
from opweld.errors import Error
from opweld.ir import Block, Composite, Module, Operation, Size, Symbol, Value
from opweld.ir.printer import explain
from opweld.ir.sizes import substitute
from opweld.opset.assertions import assert_
from opweld.opset.control import fused, if_, while_
from opweld.opset.sources import NEGATIVE_SIZE, name_size, read_size


def interpret(module: Module, inputs: Mapping[str, Array]) -> dict[str, Array]:
    outputs = Interpreter().block(module.body, [inputs[value.name] for value in module.inputs])
    return dict(zip(module.output_names, outputs, strict=True))


class Interpreter:
    def __init__(self) -> None:
        self.arrays: dict[Value, Array] = {}
        self.sizes: dict[Symbol, Size] = {}

    def block(self, block: Block, arguments: Sequence[Array]) -> list[Array]:
        self._bind(block.arguments, arguments, block.defines)
        for op in block:
            operands = [self.arrays[operand] for operand in op.operands]
            if op is not block.last:
                self._bind(op.results, self.operation(op, operands), op.defines)
        return operands

    def operation(self, op: Operation, operands: Sequence[Array]) -> Sequence[Array]:
        for requirement in op.requirements:
            if substitute(requirement.margin, self.sizes) < 0:
                sizes = substitute(requirement.sizes, self.sizes)
                raise Error(explain(op, requirement.message.format(*sizes)))
        definition = op.definition
        if definition is assert_:
            return ()
        if definition is if_:
            taken = op.regions[0 if operands[0] else 1].blocks
            return self.block(taken[0], ()) if taken else ()
        if definition is while_:
            while operands[0]:
                operands = self.block(op.blocks[0], operands[1:])
            return operands[1:]
        if definition is fused:
            return self.block(op.blocks[0], operands)
        if definition is read_size:
            if operands[0] < 0 and not op.defines[0].signed:
                raise Error(explain(op, NEGATIVE_SIZE.format(operands[0])))
            self.sizes[op.defines[0]] = int(operands[0])
            return ()
        if definition is name_size:
            self.sizes[op.defines[0]] = substitute(op.attributes["size"], self.sizes)
            return ()
        if isinstance(definition, Composite):
            return self.block(definition.trace(op.operands, op.attributes), operands)
        return [self._primitive(op, operands)]

    def _primitive(self, op: Operation, operands: Sequence[Array]) -> Array:
        assert op.definition.reference is not None
        attributes = {name: substitute(v, self.sizes) for name, v in op.attributes.items()}
        computed = [
            array.astype(value.dtype.computed.numpy, copy=False)
            for array, value in zip(operands, op.operands, strict=True)
        ]
        try:
            with np.errstate(all="ignore"):
                result = op.definition.reference(*computed, **attributes)
                return np.asarray(result).astype(op.result.dtype.numpy, copy=False)
        except Error as error:
            raise Error(explain(op, str(error)), error.status) from None

    def _bind(
        self, values: Sequence[Value], arrays: Sequence[Array], defines: Sequence[Symbol]
    ) -> None:
        for value, array in zip(values, arrays, strict=True):
            self.arrays[value] = array
            for size, actual in zip(value.shape, array.shape, strict=True):
                if isinstance(size, Symbol) and size in defines:
                    self.sizes[size] = actual
        for value, array in zip(values, arrays, strict=True):
            if (array.dtype, array.shape) != (
                value.dtype.numpy,
                substitute(value.shape, self.sizes),
            ):
                raise Error(f"{value} cannot hold {array.dtype}{list(array.shape)}")
