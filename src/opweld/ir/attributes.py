"""Holding an attribute's value to its annotation."""

import types
import typing
from functools import cache
from typing import Any

import numpy as np

from opweld.ir.requirements import Invalid
from opweld.ir.sizes import RunTimeFloat

_LARGEST = 1 << 62


@cache
def _taken_apart(annotation: Any) -> tuple[Any, tuple[Any, ...]]:
    return typing.get_origin(annotation), typing.get_args(annotation)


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
    if annotation is float and type(value) is int:
        return float(value)
    if annotation is float and isinstance(value, RunTimeFloat):
        return value
    kinds = arguments if origin is types.UnionType else (origin or annotation,)
    if type(value) in kinds or not all(isinstance(k, type) and k is not Any for k in kinds):
        return value
    if not isinstance(value, kinds) or type(value) is bool:
        wanted = " or ".join(kind.__name__ for kind in kinds)
        raise Invalid(f"the attribute {name} must be {wanted}, not {type(value).__name__}")
    return value
