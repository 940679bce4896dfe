"""Changing the dtype."""

from opweld.dtypes import DType, f32
from opweld.formats.onnx.table import translates
from opweld.formats.onnx.tensors import dtype_of
from opweld.ir import Value
from opweld.opset import as_dtype, bitwise
from opweld.opset.elementwise import wrapped_to
from opweld.opset.quantised import power_of_two, saturated


def converted(x: Value, to: DType, *, saturate: int = 1, round_mode: str = "up") -> Value:
    if to is DType.f8e8m0 and x.dtype is not to:
        return power_of_two(x, saturate=bool(saturate), rounding=round_mode)
    if to.is_narrow and to.is_float and saturate and x.dtype is not to:
        return saturated(as_dtype(x, x.dtype.computed if x.dtype.is_float else f32), to)
    return wrapped_to(x, to)


@translates("Cast")
def cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return converted(x, dtype_of(to), saturate=saturate, round_mode=round_mode)


@translates("CastLike")
def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return converted(x, like.dtype, saturate=saturate, round_mode=round_mode)


@translates("BitCast")
def bit_cast(x: Value, *, to: int) -> Value:
    return bitwise.bit_cast(x, dtype_of(to))
