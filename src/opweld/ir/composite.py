"""Operations that are defined by other operations."""

from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

from opweld.ir.builder import Builder
from opweld.ir.definition import Definition
from opweld.ir.graph import Block, Value
from opweld.ir.requirements import Invalid, Requirement, check
from opweld.ir.traits import Trait
from opweld.ir.types import TensorType

P = ParamSpec("P")


class Composite(Definition[P]):
    """Its body is its type rule, its meaning, and its code where it has no kernel of its own."""

    def expand(self, operands: Sequence[Value], attributes: dict[str, Any]) -> Value:
        """Build the body at the current insertion point."""
        body: Callable[..., Value] = self.rule
        return body(*operands, **attributes)

    def trace(self, operands: Sequence[Value], attributes: dict[str, Any]) -> Block:
        """The body as a block of its own, with an argument for each operand."""
        block = Block(operand.type for operand in operands)
        return Builder(block).fill(block, lambda *arguments: self.expand(arguments, attributes))

    def infer(
        self, operands: Sequence[Value], attributes: dict[str, Any]
    ) -> tuple[TensorType, tuple[Requirement, ...]]:
        try:
            block = self.trace(operands, attributes)
        except Invalid as error:
            raise Invalid(str(error).partition("\n")[0]) from None
        check(not any(op.defines for op in block), "a composite's sizes cannot depend on data")
        requirements = dict.fromkeys(r for op in block for r in op.requirements)
        return block.yielded[0].type, tuple(requirements)


def composite_with(traits: Trait) -> Callable[[Callable[P, Value]], Composite[P]]:
    return lambda body: Composite(body.__name__, body, traits=traits)


def composite(body: Callable[P, Value]) -> Composite[P]:
    """Define an operation by a function of other operations."""
    return Composite(body.__name__, body)
