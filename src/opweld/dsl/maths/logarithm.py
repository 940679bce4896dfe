"""Logarithms. With x = (1 + r) · 2ⁿ, log(x) is n · log(2) plus a series in r."""

import math

from opweld.dsl.maths.coefficients import LN2, LOG, LOG2_WIDE
from opweld.dsl.maths.floats import BIAS, FRACTION_BITS, bits_of, libm, polynomial
from opweld.dsl.values import Val, fma, val, where
from opweld.dtypes import f32, f64, i32, u64


def reduced(x: Val) -> tuple[Val, Val]:
    """r and n, with 1 + r between √½ and √2, for a positive and finite x."""
    dtype, places = x.dtype, FRACTION_BITS[x.dtype]
    subnormal = x < 2.0 ** (1 - BIAS[dtype])
    bits = bits_of(where(subnormal, x * 2.0**places, x))
    above = bits - bits_of(val(math.sqrt(0.5), dtype))
    r = (bits - (above & -1 << places)).bitcast(dtype) - 1
    top = above if dtype is f32 else (above.bitcast(u64) >> 32).to(i32)  # few CPUs convert i64s
    return r, (top >> places % 32).to(dtype) - where(subnormal, val(places, dtype), 0)


def small_log1p(r: Val, tail: Val | None = None) -> Val:
    """log(1 + r), plus a `tail` that is too small to add afterwards."""
    if r.dtype is f32:
        factor, series = r * r, polynomial(r, LOG[f32])
    else:  # it is 2 · atanh(s), whose series is far shorter, and 2s = r - r · s
        factor = s = r / (2 + r)
        series = fma(s * s, polynomial(s * s, LOG[f64]), -r)
    return fma(factor, series, r) if tail is None else fma(factor, series, tail) + r


def _with_edges(x: Val, finite: Val) -> Val:
    edge = where(x == 0, -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), finite, edge)


def log(x: Val, tail: Val | None = None) -> Val:
    (r, n), (high, low) = reduced(x), LN2[x.dtype]
    return _with_edges(x, fma(n, high, fma(n, low, small_log1p(r, tail))))


def log1p(x: Val) -> Val:
    whole = 1 + x
    lost = x - (whole - 1)
    return where(whole == 1, x, log(whole, lost / whole))


def wide_log2(x: Val) -> Val:
    """log2 of a float32, as a float64 with a dozen more correct bits."""
    r, n = reduced(x)
    s = r.to(f64) / (2 + r.to(f64))
    return fma(s, polynomial(s * s, LOG2_WIDE), _with_edges(x, n).to(f64))


def log2(x: Val) -> Val:
    return libm("log2", x) if x.dtype is f64 else wide_log2(x).to(f32)


def log10(x: Val) -> Val:
    return libm("log10", x) if x.dtype is f64 else (wide_log2(x) * math.log10(2)).to(f32)
