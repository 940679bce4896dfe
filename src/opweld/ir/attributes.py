"""Holding an attribute's value to its annotation."""

import inspect
import types
import typing
from collections.abc import Sequence
from functools import cache
from typing import Any, Literal

import numpy as np

from opweld.ir.requirements import Invalid
from opweld.ir.sizes import RunTimeFloat

_LARGEST = 1 << 62


@cache
def _taken_apart(annotation: Any) -> tuple[Any, tuple[Any, ...]]:
    return typing.get_origin(annotation), typing.get_args(annotation)


def fits(value: Any, annotation: Any) -> bool:
    """Whether it has that type. An integer of up to 64 bits is a float too."""
    if type(value) is int and not -(1 << 63) <= value < 1 << 63:
        return False
    if type(value) is annotation or annotation in (Any, inspect.Parameter.empty):
        return True
    origin, arguments = _taken_apart(annotation)
    if origin in (types.UnionType, typing.Union):
        return any(fits(value, each) for each in arguments)
    if origin is Literal:
        return value in arguments
    if origin in (list, Sequence) or (origin is tuple and arguments[1:] == (...,)):
        return isinstance(value, list | tuple) and all(fits(x, arguments[0]) for x in value)
    return isinstance(value, int | float if annotation is float else origin or annotation)


def canonical(value: Any, annotation: Any, name: str) -> Any:
    """The value with tuples for lists and Python's numbers for NumPy's, if it has that type."""
    origin, arguments = _taken_apart(annotation)
    if isinstance(value, list | tuple) and (origin is tuple or annotation is None):
        inner = arguments[0] if arguments[1:] == (...,) else None
        return tuple(canonical(item, inner, name) for item in value)
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) is int and abs(value) > _LARGEST:
        raise Invalid(f"the attribute {name} is too large")
    if annotation is float and isinstance(value, RunTimeFloat):
        return value
    kinds = arguments if origin is types.UnionType else (origin or annotation,)
    if type(value) is int and float in kinds and int not in kinds:
        return float(value)
    if type(value) in kinds or not all(isinstance(k, type) and k is not Any for k in kinds):
        return value
    if type(value) is bool or not any(fits(value, kind) for kind in kinds):
        wanted = " or ".join(kind.__name__ for kind in kinds)
        raise Invalid(f"the attribute {name} must be {wanted}, not {type(value).__name__}")
    return value
