"""A front end's table of translations. A translation's signature says what its node may give it."""

import importlib
import inspect
import keyword
import pkgutil
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, wraps
from typing import Any, ParamSpec, TypeVar

from opweld.errors import Unsupported
from opweld.ir import Definition, Invalid
from opweld.ir.attributes import fits

F = TypeVar("F", bound=Callable[..., Any])
P = ParamSpec("P")
R = TypeVar("R")

_WORDS = {"Value": "a tensor", "ndarray": "a tensor", "Subgraph": "a graph", "NoneType": "empty"}


class Translation:
    """A function of a node's inputs (by position) and attributes (by name).

    A front end overrides `unknown_attribute` and `admitted` for the habits of its format.
    """

    def __init__(self, function: Callable[..., Any], *, checks_types: bool = True) -> None:
        self.function, self.checks_types = function, checks_types

    @cached_property
    def signature(self) -> inspect.Signature:
        rule = self.function.rule if isinstance(self.function, Definition) else self.function
        return inspect.signature(rule, eval_str=self.checks_types)

    def call(self, inputs: Sequence[Any], attributes: Mapping[str, Any], **context: Any) -> Any:
        """None is an input that was left out. `context` goes to the parameters that name it."""
        given = list(inputs)
        while given and given[-1] is None:
            given.pop()
        bound = self.bind(given, attributes, **context)
        self.admit(bound.arguments)
        return self.function(*bound.args, **bound.kwargs)

    def bind(
        self, inputs: Sequence[Any], attributes: Mapping[str, Any], **context: Any
    ) -> inspect.BoundArguments:
        wanted = {name: x for name, x in context.items() if name in self.signature.parameters}
        keywords = self.keywords(attributes)
        try:
            return self.signature.bind(*inputs, **keywords, **wanted)
        except TypeError as error:
            raise Invalid(f"its inputs and attributes do not fit the operator: {error}") from None

    def keywords(self, attributes: Mapping[str, Any]) -> dict[str, Any]:
        """An attribute such as `lambda` goes to the parameter `lambda_`."""
        parameters, keywords = self.signature.parameters, {}
        for name, value in attributes.items():
            if (spelt := name + "_" * keyword.iskeyword(name)) in parameters:
                keywords[spelt] = value
            elif any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
                keywords[name] = value
            else:
                self.unknown_attribute(name, value)
        return keywords

    def admit(self, arguments: dict[str, Any]) -> None:
        for name, given in arguments.items():
            parameter = self.signature.parameters[name]
            if parameter.kind is parameter.VAR_POSITIONAL:
                arguments[name] = tuple(self.admitted(parameter, each) for each in given)
            elif parameter.kind is not parameter.VAR_KEYWORD:
                arguments[name] = self.admitted(parameter, given)

    def unknown_attribute(self, name: str, value: object) -> None:
        """If this returns, the attribute is ignored."""
        raise Unsupported(f"the attribute {name} is not supported")

    def admitted(self, parameter: inspect.Parameter, value: Any) -> Any:
        """The value as the function is given it, once it is known to suit the parameter."""
        annotation = parameter.annotation
        if value is None and parameter.default is not None and "None" not in str(annotation):
            raise Invalid(f"the input {parameter.name} is missing")
        if self.checks_types and not fits(value, annotation):
            raise Invalid(f"its {parameter.name} cannot be {_spelled(value)}")
        return value


T = TypeVar("T", bound=Translation)


class Table(dict[str, T]):
    """Translations by the names of their operators."""

    def __init__(self, translation: Callable[..., T]) -> None:
        self._translation = translation

    def translates(self, *operators: str, **options: bool) -> Callable[[F], F]:
        """A decorator that adds a function. `options` go to its `Translation`."""

        def register(function: F) -> F:
            self.update(dict.fromkeys(operators, self._translation(function, **options)))
            return function

        return register


def import_families(package: str, path: Iterable[str]) -> None:
    """Import each module of a package of translations, which adds them to their table."""
    for module in pkgutil.iter_modules(path, f"{package}."):
        importlib.import_module(module.name)


def refuse_operators(unknown: Iterable[str], file: str) -> None:
    """`unknown` has the operator of each node that has no translation, so one error lists all."""
    if counts := sorted(Counter(unknown).items()):
        listing = "".join(f"\n    {name} ({n} node{'s' * (n > 1)})" for name, n in counts)
        raise Unsupported(f"{file} uses operators that opweld does not support:{listing}")


def takes_attributes(function: Callable[P, R]) -> Callable[P, R]:
    """For a function to which translations pass on attributes that they do not name themselves."""
    translation = Translation(function)

    @wraps(function)
    def checked(*arguments: P.args, **attributes: P.kwargs) -> R:
        for name in attributes.keys() & list(translation.signature.parameters)[: len(arguments)]:
            raise Invalid(f"has no attribute {name}")
        bound = translation.bind(arguments, attributes).arguments
        translation.admit({name: bound[name] for name in attributes if name in bound})
        return function(*arguments, **attributes)

    return checked


def _spelled(value: object) -> str:
    if isinstance(value, list):
        return f"a list of {type(value[0]).__name__}" if value else "an empty list"
    kind = type(value).__name__
    return _WORDS.get(kind, f"of type {kind}")
