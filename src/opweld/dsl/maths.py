"""Vector sqrt, exp, log, powers, erf and tanh. docs/accuracy.md has their measured error.

The float32 coefficients come from tools/fit_approximations.py. float64 calls the C library.
"""

import math
from collections.abc import Sequence
from functools import reduce

from opweld.dsl.control import loop
from opweld.dsl.function import current, llvm_type, target
from opweld.dsl.routine import Routine
from opweld.dsl.values import Val, Var, clamp, fma, intrinsic, maximum, unify, val, where
from opweld.dtypes import f32, f64, i16, i32, u8

_EXP = (1.0, 1.0, 0.49999998, 0.166665387, 0.0416672212, 0.00836718077, 0.00138823973)
_TANH = (
    (1.0, 0.133775017, 0.00349129278, 2.05341328e-05, 1.32429192e-08),
    (1.0, 0.46710822, 0.0258609232, 0.000327842491, 7.73248759e-07),
)
_ERF = (
    (1.12837923, 0.176393, 0.0509182671, 0.00317868277, 0.000274107163, 2.18414785e-06),
    (1.0, 0.489658835, 0.108339667, 0.0137817918, 0.00102536786, 3.89297266e-05),
)
_LOG = (
    *(-0.5, 0.333333281, -0.250005636, 0.200013595, -0.166318797),
    *(0.142035379, -0.130829013, 0.127222559, -0.0778679176),
)
_LN2_HIGH = 355 / 512  # short enough that its product with any exponent is exact
_EXP_VANISHES = -104.0
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits


def _polynomial(x: Val, coefficients: Sequence[float]) -> Val:
    *lower, highest = coefficients
    return reduce(lambda total, c: fma(total, x, c), reversed(lower), val(highest, x.dtype))


def libm(name: str, x: Val, *others: Val) -> Val:
    """The C library's function, in float64, for each lane."""
    operands = [each.to(f64) for each in unify(x, *others)]
    function, result = Routine(name, [f64] * len(operands), f64), Var(operands[0])
    if result.lanes == 1:
        return function(*operands).to(x.dtype)
    with loop(result.lanes) as lane:
        result.set(result.with_lane(lane, function(*(each[lane] for each in operands))))
    return result.to(x.dtype)


def sqrt(x: Val) -> Val:
    return intrinsic("sqrt", x)


def _split_exp(x: Val) -> tuple[Val, Val]:
    """(m, n) with exp(x) = m · 2ⁿ."""
    shifted = fma(x, 1 / math.log(2), _ROUNDER)
    n = shifted - _ROUNDER
    rest = fma(n, _LN2_HIGH - math.log(2), fma(n, -_LN2_HIGH, x))
    return _polynomial(rest, _EXP), shifted.bitcast(i32) - val(_ROUNDER, f32).bitcast(i32)


def _two_to(n: Val) -> Val:
    return ((n + 127) << 23).bitcast(f32)


def _scaled(mantissa: Val, n: Val) -> Val:
    half = n >> 1  # in two steps, to reach the subnormals and infinity
    return mantissa * _two_to(half) * _two_to(n - half)


def exp(x: Val) -> Val:
    if x.dtype is f64:
        return libm("exp", x)
    return _scaled(*_split_exp(clamp(x, _EXP_VANISHES, 89.0)))


def exp_weight(x: Val) -> Val:
    """A fixed multiple of exp(x) for x <= 0, as a softmax needs it. It is never subnormal."""
    if x.dtype is f64:
        return exp(x)
    mantissa, n = _split_exp(maximum(x, _EXP_VANISHES))
    return where(x < _EXP_VANISHES, 0, mantissa * _two_to(n + 32))


def _split_log(x: Val) -> tuple[Val, Val]:
    """(l, n) with log(x) = l + n · log(2), for a positive and finite x."""
    subnormal = x < 2.0**-126
    bits = where(subnormal, x * 2.0**23, x).bitcast(i32)
    n = (bits - val(math.sqrt(0.5), f32).bitcast(i32)) >> 23
    rest = (bits - (n << 23)).bitcast(f32) - 1
    exponent = n.to(f32) - where(subnormal, val(23, f32), 0)
    return fma(rest * rest, _polynomial(rest, _LOG), rest), exponent


def log(x: Val) -> Val:
    if x.dtype is f64:
        return libm("log", x)
    rest, n = _split_log(x)
    finite = fma(n, _LN2_HIGH, fma(n, math.log(2) - _LN2_HIGH, rest))
    edge = where(x == 0, -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), finite, edge)


def positive_power(x: Val, y: Val) -> Val:
    """xʸ for a positive and finite x. Any other x gives some value."""
    if x.dtype is f64:
        return libm("pow", x, y)
    rest, n = _split_log(x)
    shifted = clamp(y * fma(rest, 1 / math.log(2), n), -160.0, 160.0) + _ROUNDER
    # y · n may be large, so its integer part is subtracted before anything is rounded.
    fraction = fma(y, rest, fma(y, n, _ROUNDER - shifted) * math.log(2))
    whole = shifted.bitcast(i32) - val(_ROUNDER, f32).bitcast(i32)
    return _scaled(_polynomial(clamp(fraction, -1.0, 1.0), _EXP), whole)


def twice_the_sign(x: Val) -> Val:
    """2, -2 or 0, for any number but -0."""
    if x.dtype is f32 and x.lanes == 8 and target().has("avx2"):
        # One instruction, since negating the bits of 2.0 as an integer gives those of -2.0.
        bits = [each.bitcast(i32).llvm for each in (val(2, f32, 8), x)]
        return Val(current().call("llvm.x86.avx2.psign.d", bits[0].type, bits), i32, 8).bitcast(f32)
    return where(x == 0, 0, intrinsic("copysign", 2.0, x))


def add_pair_products(a: Val, b: Val, total: Val) -> Val:
    """Each i32 lane of `a` and `b` holds two i16s. Adds the products of both to the total's."""
    name = {8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512", 4: "sse2.pmadd.wd"}.get(a.lanes)
    if name and target().has({8: "avx2", 16: "avx512bw", 4: "sse2"}[a.lanes]):
        halves = [current().builder.bitcast(x.llvm, llvm_type(i16, 2 * a.lanes)) for x in (a, b)]
        total += a.like(current().call(f"llvm.x86.{name}", a.llvm.type, halves))
        # Or else LLVM would regroup a chain of these sums, and run out of registers.
        return intrinsic("arithmetic.fence", total.bitcast(f32)).bitcast(i32)
    return total + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16)


def add_byte_products(a: Val, b: Val, total: Val) -> Val:
    """Each i32 lane of `a` holds four u8s, and of `b` four i8s. Adds their products."""
    if name := _byte_dot_product(a.lanes):
        left, right = (
            current().builder.bitcast(x.llvm, llvm_type(u8, 4 * a.lanes)) for x in (a, b)
        )
        return total.like(current().call(name, a.llvm.type, [total.llvm, left, right]))
    for shift in range(0, 32, 8):
        total += (a >> shift & 0xFF) * (b << 24 - shift >> 24)
    return total


def _byte_dot_product(lanes: int) -> str | None:
    has = target().has
    if target().is_arm:
        return "llvm.aarch64.neon.usdot.v4i32.v16i8" if lanes == 4 and has("i8mm") else None
    is_native = (has("avx512vnni") and has("avx512vl")) or (has("avxvnni") and lanes < 16)
    return f"llvm.x86.avx512.vpdpbusd.{32 * lanes}" if is_native else None


def _saturating(x: Val, limit: float, coefficients: Sequence[Sequence[float]]) -> Val:
    """An odd function that is x · P(x²) / Q(x²) up to `limit`, and exactly ±1 beyond it."""
    above, below = (_polynomial(x * x, part) for part in coefficients)
    inside = clamp(x * above / below, -1.0, 1.0)
    return where(abs(x) > limit, intrinsic("copysign", 1.0, x), inside)


def tanh(x: Val) -> Val:
    return libm("tanh", x) if x.dtype is f64 else _saturating(x, 9.1, _TANH)


def erf(x: Val) -> Val:
    return libm("erf", x) if x.dtype is f64 else _saturating(x, 3.95, _ERF)
