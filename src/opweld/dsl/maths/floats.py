"""What the functions share: the fields of a float, polynomials, and calls of the C library."""

from collections.abc import Sequence
from functools import reduce

from opweld.dsl.control import each_lane, loop, when
from opweld.dsl.function import target
from opweld.dsl.routine import Routine
from opweld.dsl.values import Val, Var, clamp, fma, intrinsic, lane_bits, unify, val, where
from opweld.dtypes import DType, f32, f64, i32, i64

FRACTION_BITS = {f32: 23, f64: 52}
BIAS = {f32: 127, f64: 1023}
_LONGEST_CHAIN = 9  # of coefficients, beyond which the latency of Horner's rule shows


def has_fma() -> bool:
    """Whether `fma` rounds only once."""
    return target().is_arm or target().has("fma")


def bits_of(x: Val) -> Val:
    return x.bitcast(i32 if x.dtype is f32 else i64)


def sqrt(x: Val) -> Val:
    return intrinsic("sqrt", x)


def with_sign_of(x: Val, size: Val | float) -> Val:
    return intrinsic("copysign", size, x)


def nearest_integer(x: Val, factor: float = 1) -> tuple[Val, Val]:
    """The one nearest to a small x · factor, as a float and as an integer of the same width."""
    rounder = val(1.5 * 2 ** FRACTION_BITS[x.dtype], x.dtype)  # leaves it in the low bits
    shifted = fma(x, factor, rounder)
    return shifted - rounder, bits_of(shifted) - bits_of(rounder)


def two_to(n: Val, dtype: DType) -> Val:
    """For an integer `n` that gives a normal number."""
    return ((n + BIAS[dtype]) << FRACTION_BITS[dtype]).bitcast(dtype)


def polynomial(x: Val, coefficients: Sequence[float]) -> Val:
    """The constant term comes first."""
    if len(coefficients) <= _LONGEST_CHAIN:
        return _horner(x, coefficients)
    even, odd = (_horner(x * x, coefficients[first::2]) for first in (1, 2))
    return fma(fma(odd, x, even), x, coefficients[0])


def _horner(x: Val, coefficients: Sequence[float]) -> Val:
    *lower, highest = coefficients
    return reduce(lambda total, c: fma(total, x, c), reversed(lower), val(highest, x.dtype))


def saturating(x: Val, limit: float, coefficients: Sequence[Sequence[float]]) -> Val:
    """An odd function that is x · P(x²) / Q(x²) up to `limit`, and exactly ±1 beyond it."""
    above, below = (polynomial(x * x, part) for part in coefficients)
    inside = clamp(x * above / below, -1.0, 1.0)
    return where(abs(x) > limit, with_sign_of(x, 1.0), inside)


def _call(name: str, operands: Sequence[Val], lane: Val) -> Val:
    function = Routine(name, [f64] * len(operands), f64)
    return function(*(x[lane].to(f64) for x in operands)).to(operands[0].dtype)


def libm(name: str, *numbers: Val) -> Val:
    """The C library's function, in float64, for each lane."""
    operands = unify(*numbers)
    result = Var(operands[0])
    with loop(result.lanes) as lane:
        result.set(result.with_lane(lane, _call(name, operands, lane)))
    return result.get()


def libm_where(is_rare: Val, usual: Val, name: str, *operands: Val) -> Val:
    """`usual`, but for the rare lanes that it does not cover, which the C library computes."""
    result = Var(usual)
    with when(lane_bits(is_rare) != 0, rarely=True), each_lane(is_rare) as lane:
        result.set(result.with_lane(lane, _call(name, operands, lane)))
    return result.get()
