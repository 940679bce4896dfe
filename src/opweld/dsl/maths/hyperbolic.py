"""The hyperbolic functions and their inverses, in forms that do not cancel near 0."""

import math

from opweld.dsl.maths.coefficients import TANH
from opweld.dsl.maths.exponential import exp, expm1
from opweld.dsl.maths.floats import BIAS, libm_where, saturating, sqrt, with_sign_of
from opweld.dsl.maths.logarithm import log1p
from opweld.dsl.values import Val, fma, minimum, where
from opweld.dtypes import f32


def _exp_overflows(x: Val) -> Val:
    return abs(x) > BIAS[x.dtype] * math.log(2)


def _square_overflows(x: Val) -> Val:
    return abs(x) > 2.0 ** (BIAS[x.dtype] // 2)


def sinh(x: Val) -> Val:
    grown = expm1(abs(x))
    size = 0.5 * (grown + grown / (grown + 1))
    return libm_where(_exp_overflows(x), with_sign_of(x, size), "sinh", x)


def cosh(x: Val) -> Val:
    grown = exp(abs(x))
    return libm_where(_exp_overflows(x), fma(grown, 0.5, 0.5 / grown), "cosh", x)


def tanh(x: Val) -> Val:
    if x.dtype is f32:
        return saturating(x, 9.1, TANH)
    grown = expm1(2 * minimum(abs(x), 20.0))
    return with_sign_of(x, grown / (grown + 2))


def asinh(x: Val) -> Val:
    size = log1p(abs(x) + x * x / (1 + sqrt(fma(x, x, 1))))
    return libm_where(_square_overflows(x), with_sign_of(x, size), "asinh", x)


def acosh(x: Val) -> Val:
    over = where(x < 1, math.nan, x - 1)
    return libm_where(
        _square_overflows(x), log1p(over + sqrt(fma(over, over, 2 * over))), "acosh", x
    )


def atanh(x: Val) -> Val:
    size = abs(x)
    ratio = size / (1 - size)
    # Near 0, the second form leaves the rounding of the quotient in a small term.
    return with_sign_of(x, 0.5 * log1p(2 * where(size < 0.5, fma(size, ratio, size), ratio)))
