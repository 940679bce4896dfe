"""pow, hypot and fmod."""

import math

from opweld.dsl.maths import logarithm
from opweld.dsl.maths.coefficients import EXP2_WIDE
from opweld.dsl.maths.exponential import scaled, small_exp
from opweld.dsl.maths.floats import (
    FRACTION_BITS,
    has_fma,
    libm,
    libm_where,
    nearest_integer,
    polynomial,
    sqrt,
    two_to,
    with_sign_of,
)
from opweld.dsl.values import Val, clamp, fma, intrinsic, unify, where
from opweld.dtypes import f32, f64

_BEYOND_FLOAT32 = 160.0  # as an exponent of 2


def _is_whole(x: Val) -> Val:
    return intrinsic("trunc", x) == x


def power(x: Val, y: Val) -> Val:
    """2 to the y · log2|x|. That product is in float64, as its rounding error is magnified."""
    if x.dtype is f64:
        return libm("pow", x, y)
    exponent = y.to(f64) * logarithm.wide_log2(abs(x))
    exponent = clamp(exponent, -_BEYOND_FLOAT32, _BEYOND_FLOAT32)
    n, whole = nearest_integer(exponent)
    size = (polynomial(exponent - n, EXP2_WIDE) * two_to(whole, f64)).to(f32)
    size = where((y == 0) | (abs(x) == 1), 1, size)
    signed = where(_is_whole(y * 0.5), size, with_sign_of(x, size))
    return where(_is_whole(y), signed, where((x < 0) & (x > -math.inf), math.nan, size))


def positive_power(x: Val, y: Val) -> Val:
    """A faster and rougher xʸ, for a positive and finite x. Any other x gives some value."""
    if x.dtype is f64:
        return libm("pow", x, y)
    r, n = logarithm.reduced(x)
    rest = logarithm.small_log1p(r)
    exponent = clamp(y * fma(rest, 1 / math.log(2), n), -_BEYOND_FLOAT32, _BEYOND_FLOAT32)
    nearest, whole = nearest_integer(exponent)
    # y · n may be large, so its integer part is subtracted before anything is rounded.
    fraction = fma(y, rest, fma(y, n, -nearest) * math.log(2))
    return scaled(small_exp(clamp(fraction, -1.0, 1.0)), nearest, whole)


def hypot(x: Val, y: Val) -> Val:
    if x.dtype is f64:
        return libm("hypot", x, y)
    a, b = x.to(f64), y.to(f64)
    is_infinite = (abs(x) == math.inf) | (abs(y) == math.inf)  # even beside a NaN
    return where(is_infinite, math.inf, sqrt(fma(a, a, b * b)).to(f32))


def fmod(x: Val, y: Val) -> Val:
    """Exact: a remainder always fits the dtype, so a fused multiply-add has nothing to round."""
    if not has_fma():
        return libm("fmod", x, y)
    a, b = unify(abs(x), abs(y))
    times = intrinsic("trunc", a / b)
    rest = intrinsic("fma", -times, b, a)
    rest = where(rest < 0, rest + b, rest)  # the quotient was rounded up to an integer
    is_rare = (times >= 2.0 ** FRACTION_BITS[x.dtype]) | (b == math.inf)
    return libm_where(is_rare, with_sign_of(x, rest), "fmod", x, y)
