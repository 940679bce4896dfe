"""The table of element types, which separates how a type is stored from how it is computed."""

from __future__ import annotations

import importlib
from enum import Enum
from functools import cache, cached_property
from typing import Any, Literal, TypeAlias

import numpy as np

from opweld.errors import Unsupported

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Kind: TypeAlias = Literal["bool", "int", "uint", "float", "complex"]


class DType(Enum):
    """An element type. Native code knows it by `code`."""

    bool = (1, "bool", "bool", 8)
    i8 = (2, "int8", "int", 8)
    i16 = (3, "int16", "int", 16)
    i32 = (4, "int32", "int", 32)
    i64 = (5, "int64", "int", 64)
    u8 = (6, "uint8", "uint", 8)
    u16 = (7, "uint16", "uint", 16)
    u32 = (8, "uint32", "uint", 32)
    u64 = (9, "uint64", "uint", 64)
    f16 = (10, "float16", "float", 16)
    bf16 = (11, "bfloat16", "float", 16)
    f32 = (12, "float32", "float", 32)
    f64 = (13, "float64", "float", 64)
    c64 = (14, "complex64", "complex", 64)
    c128 = (15, "complex128", "complex", 128)
    # The narrow types. Each element has a byte to itself, as in ml_dtypes.
    f8e4m3fn = (16, "float8_e4m3fn", "float", 8)
    f8e4m3fnuz = (17, "float8_e4m3fnuz", "float", 8)
    f8e5m2 = (18, "float8_e5m2", "float", 8)
    f8e5m2fnuz = (19, "float8_e5m2fnuz", "float", 8)
    f8e8m0 = (20, "float8_e8m0fnu", "float", 8)
    f6e2m3 = (21, "float6_e2m3fn", "float", 6)
    f6e3m2 = (22, "float6_e3m2fn", "float", 6)
    f4e2m1 = (23, "float4_e2m1fn", "float", 4)
    i4 = (24, "int4", "int", 4)
    u4 = (25, "uint4", "uint", 4)
    i2 = (26, "int2", "int", 2)
    u2 = (27, "uint2", "uint", 2)

    def __init__(self, code: int, full_name: str, kind: Kind, bits: int) -> None:
        self.code = code
        self.full_name = full_name
        self.kind = kind
        self.bits = bits
        self.bytes = -(-bits // 8)
        self.is_float = kind == "float"
        self.is_complex = kind == "complex"
        self.is_integer = kind in ("int", "uint")
        self.is_narrow = bits < (16 if self.is_float else 8)

    def __repr__(self) -> str:
        return self.name

    __str__ = __repr__
    __hash__ = object.__hash__  # an enum's own is slow Python

    @cached_property
    def computed(self) -> DType:
        """The type that arithmetic on this one is done in."""
        if self.is_float:
            return DType.f32 if self.bits < 32 else self
        return (DType.i8 if self.kind == "int" else DType.u8) if self.is_narrow else self

    @property
    def limits(self) -> tuple[float, float]:
        """The least and the greatest finite number."""
        if self.is_float:
            known = self._library.finfo(self.numpy)
            return float(known.min), float(known.max)
        lowest = -(1 << self.bits - 1) if self.kind == "int" else 0
        return lowest, lowest + (1 << self.bits) - 1

    @cached_property
    def part(self) -> DType:
        """The type of a complex number's real and imaginary parts. Any other is its own."""
        return {DType.c64: DType.f32, DType.c128: DType.f64}.get(self, self)

    @property
    def _library(self) -> Any:
        """ml_dtypes is slow to import, so only the types that NumPy lacks do so."""
        return importlib.import_module("ml_dtypes") if self is DType.bf16 or self.is_narrow else np

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        scalar: type[np.generic] = getattr(self._library, self.full_name)
        return np.dtype(scalar)

    @staticmethod
    def named(full_name: str) -> DType:
        for candidate in DType:
            if candidate.full_name == full_name:
                return candidate
        raise Unsupported(f"the element type {full_name} is not supported")

    @staticmethod
    @cache
    def of(dtype: np.dtype[Any]) -> DType:
        return DType.named(dtype.name)


boolean, i8, i16, i32, i64 = DType.bool, DType.i8, DType.i16, DType.i32, DType.i64
u8, u16, u32, u64 = DType.u8, DType.u16, DType.u32, DType.u64
f16, bf16, f32, f64 = DType.f16, DType.bf16, DType.f32, DType.f64

COMPLEX = frozenset(dtype for dtype in DType if dtype.is_complex)
NARROW = frozenset(dtype for dtype in DType if dtype.is_narrow)  # only moved and converted
REAL = frozenset(DType) - COMPLEX - NARROW
STORED = REAL | NARROW  # all that a model's constants and attributes can hold
FLOATS = frozenset(dtype for dtype in REAL if dtype.is_float)
INTEGERS = frozenset(dtype for dtype in REAL if dtype.is_integer)
NUMBERS = FLOATS | INTEGERS
