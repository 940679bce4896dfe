"""Rows of weights as small integers, in blocks that each have a scale, as MatMulNBits has them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from opweld import opset
from opweld.dtypes import Array, DType, f32
from opweld.formats.onnx.writing.spellings import element_type
from opweld.formats.onnx.writing.verbatim import node
from opweld.ir import TensorType, Value
from opweld.opset.quantised import unpacked

SMALLEST_BLOCK = 16
# The codes that a block's largest weight may map to. With 4 bits, clipping it can lower the error.
_PEAKS = {8: (127,), 4: (-7, -7.5, -8, -8.5, -9)}
_AT_ONCE = 1 << 16  # weights, whose temporaries then stay in the cache


class Blocks(NamedTuple):
    codes: Array  # [rows, blocks, bytes]. The middle code stands for 0.
    scales: Array  # [rows, blocks]
    bits: int
    width: int  # of a row, without the padding of its last block

    @property
    def block_size(self) -> int:
        size: int = self.codes.shape[2] * 8 // self.bits
        return size

    def times(self, x: Value) -> Value:
        """`x` times each row. Level 4 lets a runtime round each block of `x` to bytes."""
        rows, operands = len(self.codes), (opset.as_dtype(x, f32), *self._constants())
        y = node(
            TensorType(f32, (*x.shape[:-1], rows)),
            "com.microsoft.MatMulNBits",
            *operands,
            K=self.width,
            N=rows,
            bits=self.bits,
            block_size=self.block_size,
            accuracy_level=4,
        )
        return opset.as_dtype(y, x.dtype)

    def decoded(self, dtype: DType, pick: Callable[[Value], Value] = lambda rows: rows) -> Value:
        """The rows that are picked, in standard operators.

        Runtimes fold a Cast of constants when they load it, but repeat a DequantizeLinear each run.
        """
        codes, scales = map(pick, self._constants())
        codes = codes if self.bits == 8 else unpacked(codes, self.bits)
        wide = node(TensorType(f32, codes.shape), "Cast", codes, to=element_type(f32))
        blocks = (wide - 2 ** (self.bits - 1)) * opset.unsqueeze(scales, [-1])
        padded_width = self.scales.shape[1] * self.block_size
        rows = opset.reshape(blocks, shape=(*blocks.shape[:-2], padded_width))
        if padded_width != self.width:
            rows = opset.narrow(rows, axis=-1, start=0, count=self.width)
        return opset.as_dtype(rows, dtype)

    def _constants(self) -> tuple[Value, Value]:
        return opset.constant(value=self.codes), opset.constant(value=self.scales)


def in_blocks(rows: Array, bits: int, size: int) -> Blocks:
    """Blocks are made smaller than `size` if that would pad the rows much."""
    count, width = rows.shape
    while size > SMALLEST_BLOCK and -width % size > width // 16:
        size //= 2
    blocks = -(-width // size)
    codes = np.empty((count, blocks, size * bits // 8), np.uint8)
    scales = np.empty((count, blocks), np.float32)
    step = max(_AT_ONCE // width, 1)
    for start in range(0, count, step):
        part = slice(start, start + step)
        padded = np.pad(rows[part].astype(np.float32), [(0, 0), (0, -width % size)])
        steps, scales[part] = _rounded(padded.reshape(-1, blocks, size), bits)
        unsigned = (steps + 2 ** (bits - 1)).astype(np.uint8)
        codes[part] = unsigned if bits == 8 else unsigned[..., ::2] | unsigned[..., 1::2] << 4
    return Blocks(codes, scales, bits, width)


def _rounded(blocks: Array, bits: int) -> tuple[Array, Array]:
    """Each block's signed codes, and its scale: the candidate with the least squared error."""
    low, high = blocks.min(-1, keepdims=True), blocks.max(-1, keepdims=True)
    peak = np.where(high >= -low, high, low)
    unit, limit = blocks / np.where(peak == 0, 1, peak), 2 ** (bits - 1)
    steps = np.stack([np.rint(unit * code).clip(-limit, limit - 1) for code in _PEAKS[bits]])
    along, norm = (np.einsum("...i,...i", steps, other) for other in (unit, steps))
    scales = along / np.maximum(norm, 1)  # by least squares
    best = (scales * along).argmax(0)[None]
    chosen = np.take_along_axis(steps, best[..., None], 0)[0]
    return chosen, np.take_along_axis(scales, best, 0)[0] * peak[..., 0]
