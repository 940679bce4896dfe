"""The table of translations, and what each of them may ask about its node."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from opweld.dtypes import i64
from opweld.errors import Unsupported
from opweld.ir import Definition, Invalid, Size, Value, check
from opweld.ir.sizes import product
from opweld.opset import as_dtype, narrow, reshape, size_of
from opweld.opset.sources import known_sizes

F = TypeVar("F", bound=Callable[..., Any])

# An attribute that later opsets made an input reaches a translation under one name, either way.
Integers = Value | Sequence[Size]


@dataclass(frozen=True)
class Node:
    opset: int
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class Subgraph:
    """A graph attribute. Calling it builds the graph at the current insertion point."""

    build: Callable[..., list[Value]]
    input_count: int

    def __call__(self, *arguments: Value) -> list[Value]:
        wanted = self.input_count
        check(len(arguments) == wanted, f"a subgraph takes {wanted} inputs, not {len(arguments)}")
        return self.build(*arguments)


class Translation:
    """A function of a node's inputs (by position) and attributes (by name).

    If it has a keyword `node`, it is given the `Node` as well.
    """

    def __init__(self, function: Callable[..., Value | Sequence[Value]]) -> None:
        self.function = function
        self.signature = inspect.signature(
            function.rule if isinstance(function, Definition) else function
        )

    def __call__(
        self, node: Node, inputs: list[Value | None], attributes: dict[str, Any]
    ) -> Sequence[Value]:
        parameters = self.signature.parameters
        if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            for name in attributes.keys() - parameters.keys():
                raise Unsupported(f"the attribute {name} is not supported")
        while inputs and inputs[-1] is None:
            inputs.pop()
        try:
            bound = self.signature.bind(
                *inputs, **attributes, **{"node": node} if "node" in parameters else {}
            )
        except TypeError as error:
            raise Invalid(f"its inputs and attributes do not fit the operator: {error}") from None
        for name, given in bound.arguments.items():
            missing = None in given if isinstance(given, tuple) else given is None
            check(not missing or parameters[name].default is None, f"the input {name} is missing")
        results = self.function(*bound.args, **bound.kwargs)
        return [results] if isinstance(results, Value) else results


TRANSLATIONS: dict[str, Translation] = {}


def translates(*op_types: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        TRANSLATIONS.update(dict.fromkeys(op_types, Translation(function)))
        return function

    return register


def sizes_in(integers: Integers) -> list[Size]:
    """The elements as sizes. Any that shape folding did not work out are read at run time."""
    if not isinstance(integers, Value):
        return list(integers)
    check(integers.dtype.is_integer, f"expected integers, found {integers.type}")
    if (known := known_sizes(integers)) is not None:
        return list(known.flat)
    count = product(integers.shape)
    if not isinstance(count, int):
        raise Unsupported("the rank of the result is not known before the model runs")
    flat = reshape(as_dtype(integers, i64), shape=(count,))
    return [
        size_of(reshape(narrow(flat, axis=0, start=i, count=1), shape=())) for i in range(count)
    ]


def static(integers: Integers, what: str) -> tuple[int, ...]:
    sizes = sizes_in(integers)
    numbers = tuple(size for size in sizes if isinstance(size, int))
    if len(numbers) < len(sizes):
        raise Unsupported(f"{what} must be constant")
    return numbers
