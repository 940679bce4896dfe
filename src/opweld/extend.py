"""Defining operations of your own. docs/extending.md has an example of each kind."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from opweld.dsl.maths import erf, exp, sqrt, tanh
from opweld.dsl.values import Val, fma, maximum, minimum, where
from opweld.ir import Definition, TensorType, Trait, check, composite, primitive, structural
from opweld.kernels.core.registry import ANY_DTYPE, Form, kernel

__all__ = [
    "Val",
    "composite",
    "element_kernel",
    "erf",
    "exp",
    "fma",
    "maximum",
    "minimum",
    "primitive",
    "python_operation",
    "sqrt",
    "structural",
    "tanh",
    "where",
]

P = ParamSpec("P")
F = TypeVar("F", bound=Callable[..., Val])


def element_kernel(operation: Definition[...]) -> Callable[[F], F]:
    """Give an element-wise operation its code: a function of a `Val` for each operand.

    opweld vectorises and threads it, and fuses it with its neighbours.
    """
    check(not operation.is_built_in, f"{operation} is built in, and has its own kernel")
    check(operation.has(Trait.ELEMENTWISE), f"{operation} must have Trait.ELEMENTWISE")
    operands = [ANY_DTYPE] * (len(operation.operand_names) + 1)
    return kernel(operation, Form.ELEMENT, inputs=operands, cost=8)


def python_operation(
    function: Callable[..., Any],
) -> Callable[[Callable[P, TensorType]], Definition[P]]:
    """Define an operation by its type rule, and the pure function of arrays that computes it."""
    return primitive(function, Trait.PYTHON | Trait.MAY_FAULT)
