"""Vector exp, erf and tanh. docs/accuracy.md has their measured error.

The float32 coefficients come from tools/fit_approximations.py. float64 calls the C library.
"""

import math
from collections.abc import Sequence
from functools import reduce

from opweld.dsl.routine import Routine
from opweld.dsl.values import Val, clamp, fma, intrinsic, maximum, val, where
from opweld.dtypes import f32, f64, i32

_EXP = (1.0, 1.0, 0.49999998, 0.166665387, 0.0416672212, 0.00836718077, 0.00138823973)
_TANH = (
    (1.0, 0.133775017, 0.00349129278, 2.05341328e-05, 1.32429192e-08),
    (1.0, 0.46710822, 0.0258609232, 0.000327842491, 7.73248759e-07),
)
_ERF = (
    (1.12837923, 0.176393, 0.0509182671, 0.00317868277, 0.000274107163, 2.18414785e-06),
    (1.0, 0.489658835, 0.108339667, 0.0137817918, 0.00102536786, 3.89297266e-05),
)
_LN2_HIGH = 355 / 512  # short enough that its product with any exponent is exact
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits


def _polynomial(x: Val, coefficients: Sequence[float]) -> Val:
    *lower, highest = coefficients
    return reduce(lambda total, c: fma(total, x, c), reversed(lower), val(highest, x.dtype))


def _in_c(name: str, x: Val) -> Val:
    function = Routine(name, [f64], f64)
    if x.lanes == 1:
        return function(x)
    return reduce(lambda y, lane: y.with_lane(lane, function(x[lane])), range(x.lanes), x)


def _split_exp(x: Val) -> tuple[Val, Val]:
    """(m, n) with exp(x) = m · 2ⁿ."""
    shifted = fma(x, 1 / math.log(2), _ROUNDER)
    n = shifted - _ROUNDER
    rest = fma(n, _LN2_HIGH - math.log(2), fma(n, -_LN2_HIGH, x))
    return _polynomial(rest, _EXP), shifted.bitcast(i32) - val(_ROUNDER, f32).bitcast(i32)


def _two_to(n: Val) -> Val:
    return ((n + 127) << 23).bitcast(f32)


def exp(x: Val) -> Val:
    if x.dtype is f64:
        return _in_c("exp", x)
    mantissa, n = _split_exp(clamp(x, -104.0, 89.0))
    half = n >> 1  # in two steps, to reach the subnormals and infinity
    return mantissa * _two_to(half) * _two_to(n - half)


def exp_weight(x: Val) -> Val:
    """exp(x) for x <= 0, as a softmax needs it: a result below 1e-37 may become 0."""
    if x.dtype is f64:
        return exp(x)
    mantissa, n = _split_exp(maximum(x, -86.0))
    return where(x < -86.0, 0, mantissa * _two_to(n))


def _saturating(x: Val, limit: float, coefficients: Sequence[Sequence[float]]) -> Val:
    """An odd function that is x · P(x²) / Q(x²) up to `limit`, and exactly ±1 beyond it."""
    above, below = (_polynomial(x * x, part) for part in coefficients)
    inside = clamp(x * above / below, -1.0, 1.0)
    return where(abs(x) > limit, intrinsic("copysign", 1.0, x), inside)


def tanh(x: Val) -> Val:
    return _in_c("tanh", x) if x.dtype is f64 else _saturating(x, 9.1, _TANH)


def erf(x: Val) -> Val:
    return _in_c("erf", x) if x.dtype is f64 else _saturating(x, 3.95, _ERF)
