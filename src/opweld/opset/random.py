"""Random numbers, as a pure function of a key and of each element's place."""

import math
from typing import Any

import numpy as np

from opweld.dtypes import Array, DType, f32, f64, i64, u32
from opweld.ir import Shape, TensorType, Value, check, primitive
from opweld.opset.bitwise import bit_xor, shift_right
from opweld.opset.elementwise import as_dtype, cast, cos, log, sqrt
from opweld.opset.views import require_natural

_GOLDEN = 0x9E3779B97F4A7C15 - (1 << 64)


def _mixed(x: Any) -> Any:
    """MurmurHash3's finaliser, on 32-bit words."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = (x ^ x >> shift) * factor
    return x ^ x >> 16


def hashed(place_low: Any, place_high: Any, key_low: Any, key_high: Any) -> Any:
    """Hashes an index and a key, each as two u32 halves. It runs in NumPy and in kernels."""
    return _mixed(_mixed(place_low ^ key_low) + key_high + place_high * 0x9E3779B9)


def _random_bits(key: Array, *, shape: tuple[int, ...]) -> Any:
    wholes = (np.arange(math.prod(shape)), key.reshape(1))
    return hashed(*((x >> s).astype(np.uint32) for x in wholes for s in (0, 32))).reshape(shape)


@primitive(_random_bits)
def random_bits(key: Value, *, shape: Shape) -> TensorType:
    check(key.type == TensorType(i64, ()), f"the key is {key.type}, not i64[]")
    require_natural(shape)
    return TensorType(u32, shape)


def uniform(key: Value, shape: Shape, dtype: DType) -> Value:
    """In [0, 1). It has only as many bits as the dtype holds, so that none rounds up to 1."""
    bits = {DType.f16: 11, DType.bf16: 8, f32: 24, f64: 31}.get(dtype, 0)
    check(bits, f"cannot draw {dtype}")
    whole = cast(shift_right(random_bits(key, shape=shape), 32 - bits), to=DType.i32)
    return as_dtype(cast(whole, to=dtype.computed) * 2.0**-bits, dtype)


def normal(keys: tuple[Value, Value], shape: Shape, dtype: DType) -> Value:
    """By the Box-Muller transform."""
    radius, angle = (uniform(key, shape, dtype.computed) for key in keys)
    return as_dtype(sqrt(-2 * log(1 - radius)) * cos(2 * math.pi * angle), dtype)


def derived_key(key: Value, *numbers: Value) -> Value:
    """A key that seems unrelated to that for any other numbers."""
    for number in numbers:
        key = (key + number + 1) * _GOLDEN
        key = bit_xor(key, shift_right(key, 32)) * _GOLDEN
    return key
