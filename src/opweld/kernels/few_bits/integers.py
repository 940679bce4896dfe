"""The product of activations that are rounded to bytes with weights of a few bits.

Each block is summed exactly in integers, then scaled and added to a float32 total. Codes need only
a shift and a mask to become bytes, so one tile serves any number of rows.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import product

from opweld.backend.target import Tiling
from opweld.dsl import values
from opweld.dsl.control import loop
from opweld.dsl.dots import UNLIMITED, ByteDot
from opweld.dsl.function import target
from opweld.dsl.memory import Ptr
from opweld.dsl.routine import Parameter, PointerTo, Routine
from opweld.dsl.values import Int, Val, Var, fma, val, where
from opweld.dsl.view import View
from opweld.dtypes import DType, bf16, f16, f32, i32, i64
from opweld.ir import Size
from opweld.ir.sizes import estimate
from opweld.kernels.core.formats import Format
from opweld.kernels.core.group import Epilogue
from opweld.kernels.core.registry import Form, Takes, kernel
from opweld.kernels.core.rows import Rows
from opweld.kernels.few_bits.planes import (
    STREAM_AHEAD,
    PackedPlanes,
    PanelFormat,
    Prefetcher,
    Tile,
    tiles_of,
)
from opweld.kernels.gemm.blocking import Block, MicroPanel, multiply_by_blocks
from opweld.kernels.gemm.matmul import PANELS, Product
from opweld.kernels.gemm.tile import (
    PREFETCH_EVERY,
    AddProduct,
    IndirectionBuffer,
    Lookahead,
    add_or_store,
    prefetch_epilogue,
)
from opweld.opset import packed_few_bits
from opweld.opset.packed_few_bits import BLOCK_HEADER, LARGEST_BYTE

BLOCKS = (16, 32, 64, 128, 256)  # for which float32 holds a block's sum exactly
_EVERY_BYTE = 0x01010101
_LEAST_ROWS = 4  # of a tile, among which unpacking the codes is shared


def width_for(tiling: Tiling, columns: int) -> int:
    """Wide panels would leave a CPU with few registers too short a tile."""
    usual = tiling.width_for(f32, columns)
    return usual if tiling.wide[0] > _LEAST_ROWS else min(usual, tiling.width(f32))


def _tiling(tiling: Tiling, width: int) -> Tiling:
    """Half the float tile's sums, since each has a total too."""
    t = tiling.with_width(f32, width)
    return replace(t, rows=max(t.rows // 2, _LEAST_ROWS))


class _Codes:
    """How the codes become the bytes that the CPU multiplies, which are `shift` less."""

    def __init__(self, format: PanelFormat) -> None:
        self.bits, dots = format.encoding.bits, format.t.dots
        self.shift = 128 if self.bits == 8 and not dots.mixed_quads else 0
        codes = (-self.shift, (1 << self.bits) - 1 - self.shift)
        self.dot = ByteDot(dots, codes, (-LARGEST_BYTE, LARGEST_BYTE))
        self.fields = 8 // self.bits

    def field(self, word: Val, place: int) -> Val:
        """A code from each byte."""
        if self.bits == 8:
            return word ^ (self.shift * _EVERY_BYTE - (1 << 32)) if self.shift else word
        return word >> self.bits * place & ((1 << self.bits) - 1) * _EVERY_BYTE


def _block_sums(
    a: Sequence[Ptr], b: PackedPlanes, first: Val, words: int, ahead: Prefetcher
) -> Tile:
    """One block's exact sums. Unless it has zero points, the middle code is subtracted."""
    format, codes = b.format, _Codes(b.format)
    lanes, dot = format.lanes, codes.dot
    places = list(product(range(len(a)), format.columns))

    def zeros() -> Tile:
        return {place: Var(val(0, i32, lanes)) for place in places}

    def add_words(start: Int, count: int, sums: Tile, add: AddProduct) -> None:
        with loop(count) as offset:
            ahead.advance()
            loaded = {j: (b.words(first + start + offset) + j).load(lanes) for j in format.columns}
            for place in range(codes.fields):
                right = {j: codes.field(word, place) for j, word in loaded.items()}
                for i, row in enumerate(a):
                    left = (row + (offset + start) * codes.fields)[BLOCK_HEADER + place]
                    for j in format.columns:
                        sums[i, j].set(add(right[j], left.splat(lanes), sums[i, j]))

    sums = zeros()
    if not (format.encoding.has("zero point") or codes.shift):
        for i, j in places:
            sums[i, j].set(a[i][1])
    if dot.steps in (1, UNLIMITED):
        add_words(0, words, sums, lambda x, y, total: dot.sum([(x, y)], total))
        return sums
    run = math.gcd(words, 1 << (dot.steps // codes.fields).bit_length() - 1)
    with loop(0, words, run) as start:
        add_words(start, run, partial := zeros(), dot.add)
        for place, total in sums.items():
            total.set(total + dot.widened(partial[place]))
    return sums


def _tile(
    a: Sequence[Ptr], b: PackedPlanes, block: int, first: Val, stop: Val, ahead: Prefetcher
) -> Tile:
    """Some rows times the first panel, over blocks `first` to `stop`."""
    format, encoding = b.format, b.format.encoding
    lanes, words, shift = format.lanes, block // encoding.per_word, _Codes(format).shift
    totals = {(i, j): Var(val(0, f32, lanes)) for i in range(len(a)) for j in format.columns}
    with loop(first, stop) as number:
        blocks = [row + number * (BLOCK_HEADER + block // i32.bytes) for row in a]
        sums = _block_sums(blocks, b, number * words, words, ahead)
        parameters = {j: b.block_parameters(number, j) for j in format.columns}
        for (i, j), total in totals.items():
            (scale, zero_point), exact = parameters[j], sums[i, j].to(f32)
            if zero_point is not None:
                offset = blocks[i][1].splat(lanes).to(f32)
                exact = fma((zero_point - shift) * (1 / encoding.middle), offset, exact)
            total.set(fma(exact * blocks[i].of(f32)[0], scale, total))
    return totals


@cache
def _tile_routine(format: PanelFormat, block: int) -> Routine:
    width = format.width

    def body(
        rows: Val,
        a: Ptr,
        a_pitch: Val,
        c: Ptr,
        c_pitch: Val,
        count: Val,
        first: Val,
        stop: Val,
        distance: Val,
        step: Val,
        touched: Val,
        tensors: Val,
        *planes: Ptr | Val,
    ) -> None:
        weights, words = PackedPlanes.received(format, planes), block // format.encoding.per_word
        with loop(count) as panel:
            b, corner = weights.from_panel(panel), c + panel * width
            for top, height in tiles_of(rows, format.t.rows):
                if height == format.t.rows:
                    row = width * f32.bytes
                    prefetch_epilogue(Lookahead(0, 0, touched, tensors), height, panel * row, row)
                ahead = Prefetcher(format, b.words(first * words), distance, step)
                left = [a + (top + i) * a_pitch for i in range(height)]
                totals = _tile(left, b, block, first, stop, ahead)
                sums = [(corner + (top + i) * c_pitch + j, x) for (i, j), x in totals.items()]
                add_or_store(sums, first > 0)

    parameters: list[Parameter] = [i64, PointerTo(i32), i64, PointerTo(f32), *[i64] * 8]
    name = f"opweld_dot_{format.suffix}_{block}"
    return Routine(name, parameters + format.parameters, body=body)


@kernel(
    packed_few_bits.few_bit_dot,
    Form.ANCHOR,
    dtypes=[f16, bf16, f32],
    inputs=[Takes(Format.ND, dtype=i32), PANELS],
)
def few_bit_dot(
    out: Epilogue,
    rows: View,
    *panels: View,
    encoding: str,
    block: int,
    depth: int,
    columns: Size,
    dtype: DType,
) -> None:
    p, width = Product(out, rows, panels[0], 3), estimate(panels[1].shape[-1])
    t = _tiling(target().tiling, width)
    weights = PackedPlanes.of(panels, encoding, t)
    per_block, pitch = block // weights.format.encoding.per_word, rows.shape[-1]
    # The cache blocking counts words of codes, since they take the room that floats would.
    words = -(-depth // block) * per_block
    extents, row_bytes = p.extents._replace(depth=words), width * i32.bytes

    def left(part: MicroPanel, spare: Rows) -> Rows:
        return Rows(rows.origin + part.row * pitch, pitch)

    def multiply(part: MicroPanel, a: Rows | IndirectionBuffer, columns: Block, c: Rows) -> None:
        assert isinstance(a, Rows)
        blocks = (values.ceil_div(x, per_block) for x in (part.start, part.start + part.depth))
        # One micro-panel streams its weights. Several share the prefetching of the next block.
        is_alone = val(extents.rows) <= t.rows
        step = where(is_alone, row_bytes, columns.step // PREFETCH_EVERY)
        is_last = part.start + part.depth >= words
        following = where(is_last, columns.panels * words - part.start, part.depth) * row_bytes
        distance = where(is_alone, STREAM_AHEAD, following + columns.tile * step * part.depth)
        ahead = distance, step, columns.epilogue.touched, columns.epilogue.tensors
        b = weights.from_panel(columns.first_panel)
        _tile_routine(b.format, block)(
            part.rows, *a, *c, columns.panels, *blocks, *ahead, *b.arguments
        )

    multiply_by_blocks(out, extents, t, f32, left, multiply, p.locate, p.row_stride)
