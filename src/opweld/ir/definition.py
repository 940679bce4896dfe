"""Definitions: what a kind of operation takes, gives and means."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from enum import Flag, auto
from typing import Any, Generic, ParamSpec

from opweld.ir.context import DEFINITIONS, current_builder
from opweld.ir.graph import Operation, Value
from opweld.ir.requirements import Requirement, check, collecting
from opweld.ir.types import TensorType

P = ParamSpec("P")


class Trait(Flag):
    """Facts that passes rely on, so that none of them lists operations by name."""

    NONE = 0
    ELEMENTWISE = auto()
    COMMUTATIVE = auto()
    ASSOCIATIVE = auto()
    REDUCTION = auto()  # over the attribute `axes`, which stay in the result with size 1
    VIEW = auto()  # the same elements, addressed another way
    TERMINATOR = auto()


class Definition(Generic[P]):
    """A kind of operation. Calling it builds one.

    The signature of `rule` gives the operands (positional) and the attributes (keyword-only). The
    rule checks them and returns the result's type. A structural operation's rule returns nothing:
    whoever creates one states its result types, and `check_regions` holds them to its regions.
    """

    def __init__(
        self,
        name: str,
        rule: Callable[P, Any],
        *,
        reference: Callable[..., Any] | None = None,
        traits: Trait = Trait.NONE,
        check_regions: Callable[[Operation], None] | None = None,
    ) -> None:
        check(name not in DEFINITIONS, f"an operation named {name} is already defined")
        self.name, self.rule, self.reference = name, rule, reference
        self.traits, self.check_regions = traits, check_regions
        self.__doc__ = rule.__doc__
        parameters = inspect.signature(rule).parameters.values()
        self.operand_names = [p.name for p in parameters if p.kind < p.VAR_POSITIONAL]
        self.variadic = any(p.kind is p.VAR_POSITIONAL for p in parameters)
        self.defaults = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}
        DEFINITIONS[name] = self

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *operands: P.args, **attributes: P.kwargs) -> Value:
        return current_builder().apply(self, operands, attributes)

    def has(self, trait: Trait) -> bool:
        return trait in self.traits

    def bind(self, operands: Sequence[Value], given: dict[str, Any]) -> dict[str, Any]:
        """The attributes in canonical form: complete, in order, and with axes counted from 0."""
        wanted = len(self.operand_names)
        check(
            len(operands) >= wanted if self.variadic else len(operands) == wanted,
            f"takes {wanted}{' or more' * self.variadic} operands, not {len(operands)}",
        )
        for name in given:
            check(name in self.defaults, f"has no attribute {name}")
        attributes = {}
        for name, default in self.defaults.items():
            value = given.get(name, default)
            check(value is not inspect.Parameter.empty, f"needs the attribute {name}")
            if name == "axis":
                value = count_axis(value, operands[0].rank)
            elif name == "axes":
                value = sorted(count_axis(axis, operands[0].rank) for axis in value)
                check(len(set(value)) == len(value), "an axis is named twice")
            attributes[name] = tuple(value) if isinstance(value, list) else value
        return attributes

    def infer(
        self, operands: Sequence[Value], attributes: dict[str, Any]
    ) -> tuple[TensorType | None, tuple[Requirement, ...]]:
        """The result's type, and what only the run can check."""
        rule: Callable[..., TensorType | None] = self.rule
        with collecting() as requirements:
            return rule(*operands, **attributes), tuple(dict.fromkeys(requirements))


def count_axis(axis: int, rank: int) -> int:
    check(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def primitive(
    reference: Callable[..., Any], traits: Trait = Trait.NONE
) -> Callable[[Callable[P, TensorType]], Definition[P]]:
    """Define an operation by its type rule and its meaning in NumPy."""
    return lambda rule: Definition(rule.__name__, rule, reference=reference, traits=traits)


def structural(
    check_regions: Callable[[Operation], None] | None = None, traits: Trait = Trait.NONE
) -> Callable[[Callable[P, None]], Definition[P]]:
    """Define an operation that holds regions, ends one, or defines a symbol."""
    return lambda rule: Definition(
        rule.__name__.removesuffix("_"), rule, traits=traits, check_regions=check_regions
    )


@structural(traits=Trait.TERMINATOR)
def yield_(*values: Value) -> None:
    """Ends a block, and hands its values to the operation that holds it."""
