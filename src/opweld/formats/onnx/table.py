"""The table of translations, and what each of them may ask about its node."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from opweld.errors import Unsupported
from opweld.formats.onnx.attributes import check_types
from opweld.formats.onnx.containers import Item
from opweld.ir import Definition, Invalid, Value, check
from opweld.runtime.image import TensorInfo

F = TypeVar("F", bound=Callable[..., Any])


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
    declared_inputs: Sequence[TensorInfo]
    declared_outputs: Sequence[TensorInfo]

    def __call__(self, *arguments: Item, trips: Sequence[Value] = ()) -> list[Item]:
        """A loop's body is told which trip it is on, so that each draws other random numbers."""
        wanted = len(self.declared_inputs)
        check(len(arguments) == wanted, f"a subgraph takes {wanted} inputs, not {len(arguments)}")
        return self.build(arguments, trips)


class Translation:
    """A function of a node's inputs (by position) and attributes (by name).

    If it has a keyword `node`, it is given the `Node` as well.
    """

    def __init__(self, function: Callable[..., Any], *, containers: bool = False) -> None:
        self.function, self.takes_containers = function, containers
        rule = function.rule if isinstance(function, Definition) else function
        self.signature = inspect.signature(rule)
        self.is_built_in = f"{getattr(function, '__module__', '')}".startswith("opweld.formats.")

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
        if self.is_built_in:
            check_types(bound)
        results = self.function(*bound.args, **bound.kwargs)
        return [results] if isinstance(results, Item) else results


TRANSLATIONS: dict[str, Translation] = {}


def translates(*op_types: str, containers: bool = False) -> Callable[[F], F]:
    def register(function: F) -> F:
        TRANSLATIONS.update(dict.fromkeys(op_types, Translation(function, containers=containers)))
        return function

    return register
