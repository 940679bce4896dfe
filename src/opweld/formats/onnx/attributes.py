"""Holding what a node gives its translation to the annotations of that function."""

import inspect
import types
import typing
from collections.abc import Callable, Sequence
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

from opweld.ir import Invalid

P = ParamSpec("P")
T = TypeVar("T")

_WORDS = {"Value": "a tensor", "ndarray": "a tensor", "Subgraph": "a graph", "NoneType": "empty"}


@cache
def _test(annotation: Any) -> Callable[[Any], bool]:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union):
        tests = list(map(_test, arguments))
        return lambda value: any(test(value) for test in tests)
    if origin is Sequence:
        item = _test(arguments[0])
        return lambda value: isinstance(value, list | tuple) and all(map(item, value))
    if annotation in (Any, object, inspect.Parameter.empty):
        return lambda _: True
    kind = int | float if annotation is float else origin or annotation
    return lambda value: isinstance(value, kind)


def _spelled(value: object) -> str:
    if isinstance(value, list):
        return f"a list of {type(value[0]).__name__}" if value else "an empty list"
    kind = type(value).__name__
    return _WORDS.get(kind, f"of type {kind}")


def check_types(bound: inspect.BoundArguments) -> None:
    for name, given in bound.arguments.items():
        parameter = bound.signature.parameters[name]
        for value in given if parameter.kind is parameter.VAR_POSITIONAL else [given]:
            if not _test(parameter.annotation)(value):
                raise Invalid(f"its {name} cannot be {_spelled(value)}")


def takes_attributes(function: Callable[P, T]) -> Callable[P, T]:
    """For a function to which translations pass on attributes that they do not name themselves."""
    signature = inspect.signature(function)

    @wraps(function)
    def checked(*arguments: P.args, **attributes: P.kwargs) -> T:
        for name in attributes.keys() & list(signature.parameters)[: len(arguments)]:
            raise Invalid(f"has no attribute {name}")
        check_types(signature.bind_partial(**attributes))
        return function(*arguments, **attributes)

    return checked
