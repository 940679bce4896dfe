"""Definitions: the operands, attributes, result type and meaning of each kind of operation."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Generic, NamedTuple, ParamSpec

from opweld.ir.attributes import canonical
from opweld.ir.context import BUILT_IN, PUBLIC, USERS_OWN, current_builder
from opweld.ir.graph import Operation, Value
from opweld.ir.requirements import Invalid, Requirement, check, check_extent, collecting
from opweld.ir.sizes import hints_in
from opweld.ir.traits import Trait
from opweld.ir.types import TensorType
from opweld.limits import MOST_ELEMENTS, NUMPY_AXES

P = ParamSpec("P")
Check = Callable[[Operation], None]
Types = tuple[TensorType, ...]  # of an operation's results; none are inferred for a structural one


class Signature(NamedTuple):
    attributes: Mapping[str, Any]
    types: Types
    requirements: tuple[Requirement, ...]


_signatures: dict[object, Signature] = {}
_CACHE_SIZE = 10_000


class Definition(Generic[P]):
    """A kind of operation. Calling it builds one.

    The signature of `rule` gives the operands (positional) and the attributes (keyword-only). The
    rule checks them and returns the result's type. A structural operation's rule returns nothing:
    whoever creates one states its result types, which `check_signature` may inspect at once, and
    `check_regions` holds them to the regions when those are filled.
    """

    def __init__(
        self,
        name: str,
        rule: Callable[P, Any],
        *,
        reference: Callable[..., Any] | None = None,
        traits: Trait = Trait.NONE,
        check_signature: Check | None = None,
        check_regions: Check | None = None,
        region_names: Sequence[str] = (),
        structural: bool = False,
    ) -> None:
        check(name.isascii() and name.isidentifier(), f"{name!r} cannot name an operation")
        self.is_built_in: bool = rule.__module__.startswith("opweld.")
        taken = name in (BUILT_IN if self.is_built_in else PUBLIC)
        check(not taken, f"{name} is the name of a built-in operation: give yours another")
        self.check_signature, self.region_names = check_signature, region_names
        self.name, self.rule, self.reference = name, rule, reference
        self._traits, self.check_regions = traits.value, check_regions
        self.is_structural = structural
        self.__doc__ = rule.__doc__
        parameters = inspect.signature(rule).parameters.values()
        self.operand_names = [p.name for p in parameters if p.kind < p.VAR_POSITIONAL]
        self.variadic = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "")
        self.defaults = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}
        (BUILT_IN if self.is_built_in else USERS_OWN)[name] = self

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *operands: P.args, **attributes: P.kwargs) -> Value:
        return current_builder().apply(self, operands, attributes)

    def results(self, *operands: Value, **attributes: Any) -> tuple[Value, ...]:
        """Build an operation that has several results."""
        return current_builder().create(self, operands, attributes).results

    @cached_property
    def annotations(self) -> dict[str, Any]:
        return inspect.get_annotations(self.rule, eval_str=True)

    def has(self, trait: Trait) -> bool:
        return bool(self._traits & trait._value_)  # `in` takes ten times as long

    def check_names(self, operands: Sequence[Value], attributes: Iterable[str]) -> None:
        wanted = len(self.operand_names)
        if len(operands) < wanted or (len(operands) > wanted and not self.variadic):
            raise Invalid(
                f"takes {wanted}{' or more' * bool(self.variadic)} operands, not {len(operands)}"
            )
        for name in attributes:
            if name not in self.defaults:
                raise Invalid(f"has no attribute {name}")

    def bind(self, operands: Sequence[Value], given: dict[str, Any]) -> dict[str, Any]:
        """The attributes in canonical form: complete, in order, and with axes counted from 0."""
        self.check_names(operands, given)
        attributes = {}
        for name, default in self.defaults.items():
            value = given.get(name, default)
            check(value is not inspect.Parameter.empty, f"needs the attribute {name}")
            value = canonical(value, self.annotations.get(name), name)
            if name == "axis" and operands:
                value = count_axis(value, operands[0].rank)
            elif name == "axes" and operands:
                value = tuple(sorted(count_axis(axis, operands[0].rank) for axis in value))
                check(len(set(value)) == len(value), "an axis is named twice")
            attributes[name] = value
        return attributes

    def infer(
        self, operands: Sequence[Value], attributes: dict[str, Any]
    ) -> tuple[Types, tuple[Requirement, ...]]:
        """The results' types, and what only the run can check."""
        rule: Callable[..., TensorType | None] = self.rule
        type, requirements = collecting(lambda: rule(*operands, **attributes))
        return (type,) if isinstance(type, TensorType) else (), requirements

    @property
    def _caches_signatures(self) -> bool:
        """An internal operation's attributes may be any objects, such as a user's function."""
        return not self.has(Trait.INTERNAL)

    def signature(self, operands: Sequence[Value], given: dict[str, Any]) -> Signature:
        """`bind` and `infer`. A built-in rule looks only at types, so its results are cached."""
        key = None
        if self.is_built_in and operands:
            types = [x.type for x in operands]
            hints = hints_in([*[type.shape for type in types], *given.values()])
            key = (self, repr(given) if given else "", hints, *types)
            if known := _signatures.get(key):
                return known
        attributes = self.bind(operands, given)
        found = Signature(attributes, *self.infer(operands, attributes))
        for type in found.types:
            check_extent(type.shape, NUMPY_AXES, MOST_ELEMENTS)
        if key and self._caches_signatures:
            if len(_signatures) > _CACHE_SIZE:
                _signatures.clear()
            _signatures[key] = found
        return found

    def check_results(self, op: Operation, inferred: Types) -> None:
        stated = tuple(result.type for result in op.results)
        check(self.is_structural or inferred, "its rule returned no type")
        if inferred and stated != inferred:
            right, wrong = (", ".join(map(str, types)) for types in (inferred, stated))
            raise Invalid(f"gives {right}, not {wrong or 'nothing'}")
        check(not (inferred and op.defines), "defines no sizes")
        if self.check_signature:
            self.check_signature(op)


def count_axis(axis: int, rank: int) -> int:
    check(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def primitive(
    reference: Callable[..., Any], traits: Trait = Trait.NONE
) -> Callable[[Callable[P, TensorType]], Definition[P]]:
    """Define an operation by its type rule and its meaning in NumPy."""
    return lambda rule: Definition(rule.__name__, rule, reference=reference, traits=traits)


def structural(
    *,
    signature: Check | None = None,
    regions: Check | None = None,
    region_names: Sequence[str] = (),
    traits: Trait = Trait.NONE,
) -> Callable[[Callable[P, None]], Definition[P]]:
    """Define an operation that has regions, or any number of results but one.

    The decorated function checks operands and attributes, and `signature` the whole operation but
    for its regions, whenever one is created. `regions` checks it when it is verified.
    """
    return lambda rule: Definition(
        rule.__name__.removesuffix("_"),
        rule,
        traits=traits,
        check_signature=signature,
        check_regions=regions,
        region_names=region_names,
        structural=True,
    )


def _check_yield(op: Operation) -> None:
    check(not op.results and not op.defines, "has no results")


def no_regions(op: Operation) -> None:
    check(not op.regions, "takes no regions")


@structural(signature=_check_yield, regions=no_regions, traits=Trait.TERMINATOR)
def yield_(*values: Value) -> None:
    """Ends a block, and hands its values to the operation that holds it."""


def clear_signature_cache() -> None:
    _signatures.clear()
