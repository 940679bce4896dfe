"""The error function and its complement."""

from collections.abc import Sequence

from opweld.dsl.maths.coefficients import ERF, ERF_NEAR_ZERO, ERFC_TAIL, ERFC_WIDE
from opweld.dsl.maths.exponential import exp
from opweld.dsl.maths.floats import libm, polynomial, saturating, with_sign_of
from opweld.dsl.values import Val, fma, minimum, where
from opweld.dtypes import f32, f64


def _tail(x: Val, limit: float, coefficients: Sequence[float]) -> Val:
    """erfc|x| in float64. Without its factor of exp(-x²), it is smooth in (x - 3) / (x + 3)."""
    size = minimum(abs(x), limit).to(f64)
    return exp(-size * size) * polynomial((size - 3) / (size + 3), coefficients)


def erf(x: Val) -> Val:
    if x.dtype is f32:
        return saturating(x, 3.95, ERF)
    near = fma(x, polynomial(x * x, ERF_NEAR_ZERO), x)
    return where(abs(x) < 1, near, with_sign_of(x, 1 - _tail(x, 6.0, ERFC_TAIL)))


def erfc(x: Val) -> Val:
    if x.dtype is f64:
        return libm("erfc", x)
    tail = _tail(x, 10.5, ERFC_WIDE)
    return where(x < 0, 2 - tail, tail).to(f32)
