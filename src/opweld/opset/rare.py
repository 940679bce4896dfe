"""Element-wise operations that networks seldom use: bits, rounding, and the C library's."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opweld.dtypes import FLOATS, INTEGERS, NUMBERS, STORED, Array, DType
from opweld.errors import Error, Status
from opweld.ir import Definition, TensorType, Trait, Value, check, primitive
from opweld.opset.elementwise import ANY_ORDER, binary, common_dtype, unary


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
# By their names in the C library, which computes them.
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

bit_and = binary("bit_and", np.bitwise_and, INTEGERS, ANY_ORDER)
bit_or = binary("bit_or", np.bitwise_or, INTEGERS, ANY_ORDER)
bit_xor = binary("bit_xor", np.bitwise_xor, INTEGERS, ANY_ORDER)
# A count that is negative, or not below the width, shifts every bit out.
shift_left = binary("shift_left", np.left_shift, INTEGERS)
shift_right = binary("shift_right", np.right_shift, INTEGERS)


@primitive(lambda x, *, source, to: x.astype(source.numpy).view(to.numpy), Trait.ELEMENTWISE)
def reinterpret(x: Value, *, source: DType, to: DType) -> TensorType:
    """The same bits in another dtype. `source` is that of `x`, which kernels see only widened."""
    check(common_dtype(x, among=STORED) is source, f"the operand is {x.dtype}, not {source}")
    check(to in STORED and to.bytes == source.bytes, f"{source} and {to} differ in width")
    return TensorType(to, x.shape)


def bit_not(x: Value) -> Value:
    return bit_xor(x, -1 if x.dtype.kind == "int" else x.dtype.limits[1])


def bit_cast(x: Value, to: DType) -> Value:
    return x if x.dtype is to else reinterpret(x, source=x.dtype, to=to)
