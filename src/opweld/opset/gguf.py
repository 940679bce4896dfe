"""GGUF's block formats. A block is a few scales, and the codes of 32 or 256 numbers."""

import math
from collections.abc import Callable, Sequence

from opweld.dtypes import DType, f16, f32, u8, u16, u32
from opweld.ir import Value, check
from opweld.opset.bitwise import bit_and, bit_cast, shift_right
from opweld.opset.elementwise import as_dtype, power
from opweld.opset.indexing import concat, gather
from opweld.opset.quantised import unpacked
from opweld.opset.reductions import reduce_sum
from opweld.opset.sources import literal
from opweld.opset.views import broadcast_to, chunks, narrow, reshape, swap_last, unsqueeze

_NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class _Blocks:
    """Reads the fields of all blocks in turn. Each is a matrix with a row for each block."""

    def __init__(self, rows: Value) -> None:
        self.rows, self.count, self.position = rows, rows.shape[0], 0

    def bytes(self, count: int) -> Value:
        self.position += count
        return narrow(self.rows, axis=1, start=self.position - count, count=count)

    def signed(self, count: int) -> Value:
        return as_dtype(bit_cast(self.bytes(count), DType.i8), f32)

    def number(self, dtype: DType = f16) -> Value:
        word = {2: u16, 4: u32}[dtype.bytes]
        places = literal([256**i for i in range(dtype.bytes)], word)
        whole = reduce_sum(as_dtype(self.bytes(dtype.bytes), word) * places, axes=(1,))
        return as_dtype(bit_cast(whole, dtype), f32)

    def codes(self, count: int, bits: int, run: int) -> Value:
        """Each `run` of bytes holds that many codes in its low bits, and the next ones above."""
        size = count * bits // 8
        fields = unpacked(reshape(self.bytes(size), shape=(self.count, size // run, run, 1)), bits)
        return as_dtype(reshape(swap_last(fields), shape=(self.count, count)), f32)

    def repeated(self, field: Value) -> Value:
        """A number for each part of a block of 256, as one for each element."""
        parts = field.shape[1]
        spread = broadcast_to(unsqueeze(field, [2]), shape=(self.count, parts, 256 // parts))
        return reshape(spread, shape=(self.count, 256))


def _small(bits: int, has_least: bool) -> Callable[[_Blocks], Value]:
    def decode(b: _Blocks) -> Value:
        scale, least = b.number(), b.number() if has_least else None
        codes = b.codes(32, 1, 1) * 16 + b.codes(32, 4, 16) if bits == 5 else b.codes(32, 4, 16)
        return codes * scale + least if least else (codes - 2 ** (bits - 1)) * scale

    return decode


def _q8_1(b: _Blocks) -> Value:
    scale, _ = b.number(), b.number()
    return scale * b.signed(32)


def _looked_up(b: _Blocks, table: Sequence[float]) -> Value:
    return gather(literal(table, f32), as_dtype(b.codes(32, 4, 16), DType.i32), axis=0)


def _mxfp4(b: _Blocks) -> Value:
    halved = power(literal(2, DType.f64), as_dtype(b.bytes(1), DType.f64) - 128)
    doubled = (0, 1, 2, 3, 4, 6, 8, 12)
    return as_dtype(halved, f32) * _looked_up(b, [*doubled, *(-x for x in doubled)])


def _q2_k(b: _Blocks) -> Value:
    scales, leasts = chunks(b.codes(32, 4, 16), 1, [16, 16])
    codes = b.codes(256, 2, 32)
    return b.repeated(b.number() * scales) * codes - b.repeated(b.number() * leasts)


def _q3_k(b: _Blocks) -> Value:
    codes = b.codes(256, 1, 32) * 4 + b.codes(256, 2, 32) - 4
    scales = b.codes(16, 4, 8) + b.codes(16, 2, 4) * 16 - 32
    return b.repeated(b.number() * scales) * codes


def _with_six_bit_scales(bits: int) -> Callable[[_Blocks], Value]:
    def decode(b: _Blocks) -> Value:
        factors, firsts = (b.number(), b.number()), (b.bytes(4), b.bytes(4))
        lows = chunks(b.codes(8, 4, 4), 1, [4, 4])
        scale, least = (
            b.repeated(
                factor
                * concat(
                    as_dtype(bit_and(first, 63), f32),
                    as_dtype(shift_right(first, 6), f32) * 16 + low,
                    axis=1,
                )
            )
            for factor, first, low in zip(factors, firsts, lows, strict=True)
        )
        codes = b.codes(256, 1, 32) * 16 + b.codes(256, 4, 32) if bits == 5 else b.codes(256, 4, 32)
        return scale * codes - least

    return decode


def _q6_k(b: _Blocks) -> Value:
    codes = b.codes(256, 4, 64) + b.codes(256, 2, 32) * 16 - 32
    return b.repeated(b.signed(16) * b.number()) * codes


# The elements and the bytes of a block, and how it is read.
BLOCK_FORMATS: dict[str, tuple[int, int, Callable[[_Blocks], Value]]] = {
    "q4_0": (32, 18, _small(4, has_least=False)),
    "q4_1": (32, 20, _small(4, has_least=True)),
    "q5_0": (32, 22, _small(5, has_least=False)),
    "q5_1": (32, 24, _small(5, has_least=True)),
    "q8_0": (32, 34, lambda b: b.number() * b.signed(32)),
    "q8_1": (32, 36, _q8_1),
    "iq4_nl": (32, 18, lambda b: b.number() * _looked_up(b, _NON_LINEAR)),
    "mxfp4": (32, 17, _mxfp4),
    "q2_k": (256, 84, _q2_k),
    "q3_k": (256, 110, _q3_k),
    "q4_k": (256, 144, _with_six_bit_scales(4)),
    "q5_k": (256, 176, _with_six_bit_scales(5)),
    "q6_k": (256, 210, _q6_k),
    "q8_k": (256, 292, lambda b: b.number(f32) * b.signed(256)),
}


def dequantise_blocks(x: Value, format: str, shape: tuple[int, ...]) -> Value:
    """The float32 tensor that these bytes hold."""
    elements, size, decode = BLOCK_FORMATS[format]
    check(x.dtype is u8 and shape and shape[-1] % elements == 0, "needs bytes, and whole blocks")
    return reshape(
        decode(_Blocks(reshape(x, shape=(math.prod(shape) // elements, size)))), shape=shape
    )
