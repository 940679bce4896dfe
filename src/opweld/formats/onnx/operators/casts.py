"""Changing the dtype."""

from opweld import opset
from opweld.dtypes import DType, f32, u8, u32
from opweld.formats.onnx.tensors import dtype_of
from opweld.formats.onnx.translation import translates
from opweld.ir import Value, check
from opweld.opset import as_dtype, literal, rare
from opweld.opset.elementwise import clipped, is_within
from opweld.opset.quantised import saturated

_FRACTION = 23  # bits of a float32
_CARRIES = {"down": 0, "nearest": 1 << _FRACTION - 1, "up": (1 << _FRACTION) - 1}


def _power_of_two(x: Value, saturate: int, round_mode: str) -> Value:
    check(round_mode in _CARRIES, f"there is no round_mode {round_mode!r}")
    size, (low, high) = opset.absolute(as_dtype(x, f32)), DType.f8e8m0.limits
    inside = clipped(size, low, high)
    # The least power is a subnormal float32, so the small ones are doubled, and counted one less.
    is_small = opset.less(inside, 1)
    bits = rare.bit_cast(opset.where(is_small, inside * 2, inside), u32) + _CARRIES[round_mode]
    exponent = as_dtype(rare.shift_right(bits, _FRACTION), u8) - as_dtype(is_small, u8)
    is_number = opset.equal(size, size) if saturate else is_within(size, low, high)
    return rare.bit_cast(opset.where(is_number, exponent, literal(0xFF, u8)), DType.f8e8m0)


def converted(x: Value, to: DType, *, saturate: int = 1, round_mode: str = "up") -> Value:
    if to is DType.f8e8m0 and x.dtype is not to:
        return _power_of_two(x, saturate, round_mode)
    if to.is_narrow and to.is_float and saturate and x.dtype is not to:
        return saturated(as_dtype(x, x.dtype.computed if x.dtype.is_float else f32), to)
    return as_dtype(x, to)


@translates("Cast")
def cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return converted(x, dtype_of(to), saturate=saturate, round_mode=round_mode)


@translates("CastLike")
def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return converted(x, like.dtype, saturate=saturate, round_mode=round_mode)


@translates("BitCast")
def bit_cast(x: Value, *, to: int) -> Value:
    return rare.bit_cast(x, dtype_of(to))
