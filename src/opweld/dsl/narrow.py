"""Encoding and decoding the narrow dtypes. Their special values come from ml_dtypes."""

import math

import numpy as np

from opweld.dsl.values import Val, intrinsic, minimum, val, where
from opweld.dtypes import DType, f32, i8, i32, u8, u32


def shifted_to_even(bits: Val, places: int) -> Val:
    """Shifted right, and rounded to the nearest, with ties to even."""
    return (bits + ((1 << places - 1) - 1) + ((bits >> places) & 1)) >> places


def _code(number: float, dtype: DType) -> int:
    with np.errstate(all="ignore"):
        return int(np.array(number, np.float32).astype(dtype.numpy).view(np.uint8))


def _fields(dtype: DType) -> tuple[int, int]:
    """The bits of the fraction, and the bias of the exponent."""
    one = _code(1, dtype)
    fraction = (_code(2, dtype) - one).bit_length() - 1
    return fraction, one >> fraction


def decoded(bits: Val, dtype: DType) -> Val:
    if dtype.is_integer:
        spare = 8 - dtype.bits
        return (bits << spare).to(i8 if dtype.kind == "int" else u8) >> spare
    bits = bits.to(u32)
    if dtype is DType.f8e8m0:
        power = where(bits == 0, 2.0**-127, (bits << 23).bitcast(f32))
        return where(bits == 0xFF, math.nan, power)
    (fraction, bias), sign = _fields(dtype), 1 << dtype.bits - 1
    size = bits & sign - 1
    normal = ((size << 23 - fraction) + (127 - bias << 23)).bitcast(f32)
    value = where(size < 1 << fraction, size.to(i32).to(f32) * 2.0 ** (1 - bias - fraction), normal)
    value = where((bits & sign) != 0, -value, value)
    every = np.arange(2 * sign, dtype=np.uint8).view(dtype.numpy).astype(np.float32)
    for code in np.flatnonzero(~np.isfinite(every)).tolist():
        value = where(bits == code, float(every[code]), value)
    return value


def encoded(x: Val, dtype: DType) -> Val:
    if dtype.is_integer:
        return x.to(u8) & (1 << dtype.bits) - 1
    if dtype is DType.f8e8m0:  # nothing rounds to it, so this is a power of two, or NaN
        return (x.bitcast(u32) >> 23).to(u8)
    (fraction, bias), size = _fields(dtype), abs(x)
    normal = shifted_to_even(size.bitcast(u32) - (127 - bias << 23), 23 - fraction)
    steps = intrinsic("rint", minimum(size * 2.0 ** (bias + fraction - 1), 255))
    code = where(size < 2.0 ** (1 - bias), steps.to(u8).to(u32), normal)
    negative = x.bitcast(i32) < 0

    def signed(number: float) -> Val:
        return where(negative, val(_code(-number, dtype), u32), _code(number, dtype))

    finite = where(code == 0, signed(0.0), code | negative.to(u32) << dtype.bits - 1)
    overflows = code > _code(dtype.limits[1], dtype)
    return where(x != x, signed(math.nan), where(overflows, signed(math.inf), finite)).to(u8)
