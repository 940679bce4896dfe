"""Converting between the bits that a dtype stores and the type that it computes in.

LLVM's own half-precision conversions call helpers that the JIT cannot find, so they are used only
where the target has an instruction.
"""

from functools import cache

from opweld.dsl import narrow
from opweld.dsl.function import target
from opweld.dsl.values import Val, val, where
from opweld.dtypes import DType, bf16, boolean, f16, f32, f64, u8, u16, u32


@cache
def stored_type(dtype: DType) -> DType:
    return u8 if dtype.is_narrow else {boolean: u8, f16: u16, bf16: u16}.get(dtype, dtype.part)


def _converts_halves() -> bool:
    return target().is_arm or target().has("f16c")


def from_stored(bits: Val, dtype: DType) -> Val:
    if dtype.is_narrow:
        return narrow.decoded(bits, dtype)
    if dtype is bf16:
        return (bits.to(u32) << 16).bitcast(f32)
    if dtype is f16:
        return bits.bitcast(f16).to(f32) if _converts_halves() else _widen_half(bits.to(u32))
    return bits.to(dtype)


def to_stored(x: Val, dtype: DType) -> Val:
    if dtype.is_narrow:
        return narrow.encoded(x, dtype)
    if dtype is bf16:
        bits = x.bitcast(u32)
        return where(x != x, 0x7FC0, narrow.shifted_to_even(bits, 16)).to(u16)
    if dtype is f16:
        return x.to(f16).bitcast(u16) if _converts_halves() else _narrow_half(x).to(u16)
    return x.to(stored_type(dtype))


def convert(x: Val, dtype: DType) -> Val:
    """`x` as the nearest value that `dtype` can hold, in that dtype's computed type."""
    if dtype.computed is dtype:
        return x.to(dtype)
    if dtype.is_integer:
        low, high = dtype.limits
        x = where((x > low - 1) & (x < high + 1), x, 0) if x.dtype.is_float else x
        return from_stored(to_stored(x.to(dtype.computed), dtype), dtype)
    return from_stored(to_stored(_round_to_odd(x) if x.dtype is f64 else x.to(f32), dtype), dtype)


def _round_to_odd(x: Val) -> Val:
    """To float32 by round-to-odd, which avoids double rounding errors."""
    near = x.to(f32)
    back = near.to(f64)
    toward_zero = near.bitcast(u32) - (abs(back) > abs(x)).to(u32)
    return (toward_zero | (back != x).to(u32)).bitcast(f32)


def _widen_half(bits: Val) -> Val:
    aligned = (bits & 0x7FFF) << 13
    finite = (aligned.bitcast(f32) * 2.0**112).bitcast(u32)  # rebiases, subnormals included
    magnitude = where((bits & 0x7C00) == 0x7C00, aligned | 0x7F800000, finite)
    return (magnitude | (bits & 0x8000) << 16).bitcast(f32)


def _narrow_half(x: Val) -> Val:
    size = abs(x)
    normal = narrow.shifted_to_even(size.bitcast(u32) - (112 << 23), 13)
    subnormal = (size + 0.5).bitcast(u32) - val(0.5, f32).bitcast(u32)  # 0.5 has their spacing
    finite = where(size < 2.0**-14, subnormal, normal)
    magnitude = where(size < 65520, finite, where(x != x, val(0x7E00, u32), 0x7C00))
    return magnitude | (x.bitcast(u32) >> 16) & 0x8000
