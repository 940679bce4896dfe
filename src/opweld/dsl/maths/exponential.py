"""exp and expm1. With x = n · log(2) + r, exp(x) is 2ⁿ times a polynomial in r."""

import math

from opweld.dsl.function import current, target
from opweld.dsl.maths.coefficients import EXP, EXPM1, LN2
from opweld.dsl.maths.floats import FRACTION_BITS, nearest_integer, polynomial, two_to
from opweld.dsl.values import Val, clamp, fma, maximum, val, where
from opweld.dtypes import f32, f64, i8, i16, i32

_VANISHES = {f32: -104.0, f64: -746.0}
_OVERFLOWS = {f32: 89.0, f64: 710.0}


def _reduced(x: Val) -> tuple[Val, Val, Val]:
    """r, and n both as a float and as an integer."""
    (n, whole), (high, low) = nearest_integer(x, 1 / math.log(2)), LN2[x.dtype]
    return fma(n, -low, fma(n, -high, x)), n, whole


def _small_expm1(r: Val) -> Val:
    return fma(r * r, polynomial(r, EXPM1[r.dtype]), r)


def small_exp(r: Val) -> Val:
    """For |r| up to log(2) / 2."""
    return polynomial(r, (1.0, *EXP)) if r.dtype is f32 else 1 + _small_expm1(r)


def _scalef(mantissa: Val, n: Val) -> Val:
    """AVX-512's instruction for `scaled`, a register at a time."""
    lanes, native = n.lanes, 512 // n.dtype.bits
    if lanes > native:
        halves = (range(lanes // 2), range(lanes // 2, lanes))
        low, high = (_scalef(mantissa.shuffled(half), n.shuffled(half)) for half in halves)
        return low.interleaved(high, range(lanes))
    name = f"llvm.x86.avx512.mask.scalef.{'ps' if n.dtype is f32 else 'pd'}.512"
    every_lane, usual_rounding = val(-1, i16 if n.dtype is f32 else i8), val(4, i32)
    operands = [x.llvm for x in (mantissa, n, mantissa, every_lane, usual_rounding)]
    return n.like(current().call(name, n.llvm.type, operands))


def scaled(mantissa: Val, n: Val, whole: Val) -> Val:
    """mantissa · 2ⁿ, rounded once. `whole` is `n` as an integer."""
    if target().has("avx512f") and n.lanes * n.dtype.bits in (512, 1024, 2048):
        return _scalef(mantissa, n)
    half = whole >> 1  # in two steps, to reach the subnormals and infinity
    return mantissa * two_to(half, mantissa.dtype) * two_to(whole - half, mantissa.dtype)


def exp(x: Val) -> Val:
    r, n, whole = _reduced(clamp(x, _VANISHES[x.dtype], _OVERFLOWS[x.dtype]))
    return scaled(small_exp(r), n, whole)


def exp_weight(x: Val) -> Val:
    """A fixed multiple of exp(x) for x <= 0, as a softmax needs it. It is never subnormal."""
    if x.dtype is f64:
        return exp(x)
    r, _, n = _reduced(maximum(x, _VANISHES[f32]))
    return where(x < _VANISHES[f32], 0, small_exp(r) * two_to(n + 32, f32))


def expm1(x: Val) -> Val:
    r, _, n = _reduced(clamp(x, -40.0, _OVERFLOWS[x.dtype]))
    half = two_to(n - 1, x.dtype)  # 2ⁿ may overflow where the result does not
    is_tiny = abs(x) < 2.0 ** -(FRACTION_BITS[x.dtype] + 1)
    return where(is_tiny, x, 2 * fma(half, _small_expm1(r), half - 0.5))
