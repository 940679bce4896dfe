"""Division that rounds down, and its remainder."""

from opweld.ir import Value
from opweld.opset.elementwise import as_dtype, equal, less, logical_and, not_equal, where
from opweld.opset.libm import copysign, fmod, round_even


def _rounds_up(rest: Value, b: Value) -> Value:
    """Whether the quotient that leaves this `fmod` was rounded up, toward zero."""
    return logical_and(not_equal(rest, 0), not_equal(less(rest, 0), less(b, 0)))


def modulo(a: Value, b: Value, *, signs_zero: bool = True) -> Value:
    """The remainder with the sign of the divisor. Without `signs_zero`, a zero has that of `a`."""
    rest = fmod(a, b)
    if a.dtype.kind == "uint":
        return rest
    rest = where(_rounds_up(rest, b), rest + b, rest)
    return copysign(rest, b) if signs_zero and a.dtype.is_float else rest


def floor_divide(a: Value, b: Value) -> Value:
    rest = fmod(a, b)
    floored = (a - rest) / b - as_dtype(_rounds_up(rest, b), a.dtype)
    return where(equal(b, 0), a / b, round_even(floored)) if a.dtype.is_float else floored
