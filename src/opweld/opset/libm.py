"""Element-wise functions of the C maths library, and their counterparts for integers."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opweld.dtypes import FLOATS, INTEGERS, NUMBERS, Array
from opweld.errors import Error, Status
from opweld.ir import Definition, Trait
from opweld.opset.elementwise import binary, unary


def _from_math(function: Callable[[float], float]) -> Callable[[Array], Any]:
    def total(x: float) -> float:
        try:
            return function(x)
        except (OverflowError, ValueError):
            return math.inf

    return np.vectorize(total, otypes=[float])


def _fmod(a: Array, b: Array) -> Any:
    if a.dtype.kind != "f" and (np.broadcast_arrays(a, b)[1] == 0).any():
        raise Error("integer division by zero", Status.RUNTIME_FAULT)
    return np.fmod(a, b)


def _integer_power(a: Array, b: Array) -> Any:
    return np.where((b >= 0) | (np.abs(a) == 1), np.power(a, np.where(b < 0, b & 1, b)), 0)


_IN_C: dict[str, Callable[..., Any]] = {
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
    "expm1": np.expm1,
    "log1p": np.log1p,
    "log2": np.log2,
    "log10": np.log10,
    "erfc": _from_math(math.erfc),
    "lgamma": _from_math(math.lgamma),
}
# By their names in the C library.
C_FUNCTIONS: dict[str, Definition[...]] = {
    name: unary(name, f, FLOATS) for name, f in _IN_C.items()
}
C_FUNCTIONS |= {
    "atan2": binary("atan2", np.arctan2, FLOATS),
    "hypot": binary("hypot", np.hypot, FLOATS),
}

round_even = unary("round", np.rint, FLOATS)
trunc = unary("trunc", np.trunc, FLOATS)
copysign = binary("copysign", np.copysign, FLOATS)
fmod = binary("fmod", _fmod, NUMBERS, Trait.MAY_FAULT)  # with the sign of the dividend
integer_power = binary("integer_power", _integer_power, INTEGERS)  # rounded toward zero
