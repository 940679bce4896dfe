"""The table of translations, and what each of them may ask about its node."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from opweld.dtypes import DType, i64
from opweld.errors import Unsupported
from opweld.formats.onnx.containers import Item
from opweld.formats.questions import decided, decided_sizes
from opweld.ir import Definition, Invalid, Size, Value, check, count_axis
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
    random_key: Callable[[float | None], Value]  # a new one, for a seed or for none

    def wants(self, place: int) -> bool:
        return any(self.outputs[place : place + 1])


@dataclass(frozen=True)
class Subgraph:
    """A graph attribute. Calling it builds the graph at the current insertion point."""

    build: Callable[[Sequence[Item], Sequence[Value]], list[Item]]
    input_count: int

    def __call__(self, *arguments: Item, trip: Value | None = None) -> list[Item]:
        """A loop's body is told its `trip`, so that each draws other random numbers."""
        wanted = self.input_count
        check(len(arguments) == wanted, f"a subgraph takes {wanted} inputs, not {len(arguments)}")
        return self.build(arguments, [trip] if trip else [])


class Translation:
    """A function of a node's inputs (by position) and attributes (by name).

    If it has a keyword `node`, it is given the `Node` as well.
    """

    def __init__(self, function: Callable[..., Any], *, containers: bool = False) -> None:
        self.function, self.takes_containers = function, containers
        self.signature = inspect.signature(
            function.rule if isinstance(function, Definition) else function
        )

    def __call__(
        self, node: Node, inputs: list[Item | None], attributes: dict[str, Any]
    ) -> Sequence[Item | None]:
        plain = self.takes_containers or all(isinstance(each, Value | None) for each in inputs)
        check(plain, "takes tensors, not a sequence or an optional")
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
            missing &= "None" not in str(parameters[name].annotation)
            check(not missing or parameters[name].default is None, f"the input {name} is missing")
        results = self.function(*bound.args, **bound.kwargs)
        return [results] if isinstance(results, Item) else results


TRANSLATIONS: dict[str, Translation] = {}


def translates(*op_types: str, containers: bool = False) -> Callable[[F], F]:
    def register(function: F) -> F:
        TRANSLATIONS.update(dict.fromkeys(op_types, Translation(function, containers=containers)))
        return function

    return register


def sizes_in(integers: Integers) -> list[Size]:
    """The elements as sizes. Any that shape folding did not work out are read at run time."""
    if not isinstance(integers, Value):
        return list(integers)
    check(integers.dtype.is_integer, f"expected integers, found {integers.type}")
    if (known := known_sizes(integers)) is not None:
        return list(known.flat)
    (count,) = decided_sizes([product(integers.shape)], "the rank of the result")
    flat = reshape(as_dtype(integers, i64), shape=(count,))
    return [
        size_of(reshape(narrow(flat, axis=0, start=i, count=1), shape=())) for i in range(count)
    ]


def size_in(integer: Value) -> Size:
    sizes = sizes_in(integer)
    check(len(sizes) == 1, f"expected one integer, found {integer.type}")
    return sizes[0]


def static(integers: Integers, what: str) -> tuple[int, ...]:
    """The elements as numbers. If they are not constant, the model is compiled for each call's."""
    if not isinstance(integers, Value):
        return decided_sizes(integers, what)
    check(integers.dtype.is_integer, f"expected integers, found {integers.type}")
    return tuple(decided(integers, what).ravel().tolist())


def static_axis(axis: Value | int, rank: int) -> int:
    axes = static(axis, "the axis") if isinstance(axis, Value) else [axis]
    check(len(axes) == 1, f"takes one axis, not {len(axes)}")
    return count_axis(axes[0], rank)


def scalar(x: Value, dtype: DType | None = None) -> Value:
    """Exporters often give one number the shape [1]."""
    return as_dtype(reshape(x, shape=()), dtype or x.dtype)
