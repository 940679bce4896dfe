"""The tile of a CPU with AMX, for bytes and bfloats. It reads the same panels as any other.

Its micro-panels are taller, and their rows must be evenly spaced.
"""

from dataclasses import replace
from functools import cache
from itertools import product

from opweld.backend.target import MOST_ROWS, Tiling
from opweld.dsl.control import choose, loop, when
from opweld.dsl.memory import CACHE_LINE, Ptr
from opweld.dsl.routine import Routine
from opweld.dsl.tiles import SIDE, TileRegister, shaped
from opweld.dsl.values import Int, Val, Var, ceil_div, maximum, val, where
from opweld.dtypes import DType, bf16, f32, i8, i32, u8
from opweld.kernels.core.rows import Rows
from opweld.kernels.gemm.tile import (
    PREFETCH_EVERY,
    SEGMENT_WORDS,
    IndirectionBuffer,
    Lookahead,
    Panels,
    micro_kernel,
)

ROWS = 2 * SIDE
LEAST_PANELS = 16  # that are worth fetching a micro-panel for
_SUMS = {(i, j): TileRegister(2 * i + j) for i, j in product(range(2), repeat=2)}
_LEFT, _RIGHT = ([TileRegister(first + i) for i in range(2)] for first in (4, 6))


def serves(t: Tiling, narrow: DType | None) -> bool:
    """Whether it multiplies a left operand of this dtype."""
    return t.dots.has_tiles and narrow in (u8, i8, bf16)


def tiling(t: Tiling) -> Tiling:
    assert t.vectors <= len(_RIGHT)
    return replace(t, rows=ROWS)


@cache
def _routine(dtype: DType, across: int) -> Routine:
    (word, weight), width = (f32, bf16) if dtype is bf16 else (i32, i8), across * SIDE

    def body(
        rows: Val, a: IndirectionBuffer, b: Panels, c: Rows, accumulate: Val, ahead: Lookahead
    ) -> None:
        adds, done = Var(accumulate), Var(0)

        def sweep(heights: list[Int], left: Rows, depth: Val, step: Val) -> None:
            places = list(product(range(len(heights)), range(across)))
            shapes: dict[TileRegister, tuple[Int, Int]] = {}
            shapes |= {_SUMS[i, j]: (heights[i], SIDE) for i, j in places}
            shapes |= {_LEFT[i]: (height, step) for i, height in enumerate(heights)}
            shapes |= {_RIGHT[j]: (step, SIDE) for j in range(across)}
            stride = val(ahead.step) * step // PREFETCH_EVERY
            with shaped(shapes), loop(b.number) as panel:
                right = b.first + panel * b.pitch + done * width
                fetch = Var(right.address + ahead.distance)
                sums = {
                    _SUMS[i, j]: c.first + c.pitch * (i * SIDE) + (panel * width + j * SIDE)
                    for i, j in places
                }
                for register in sums:
                    register.clear()
                with when(adds.get()):
                    for register, place in sums.items():
                        register.load(place, c.pitch)
                with loop(0, depth, step) as k:
                    for i, j in places:
                        if j == 0:
                            _LEFT[i].load(left.row(i * SIDE) + k * word.bytes, left.pitch)
                        if i == 0:
                            _RIGHT[j].load(right + k * width + j * SIDE, width)
                        _SUMS[i, j].add_product(_LEFT[i], _RIGHT[j], dtype, weight)
                    with loop(0, stride, CACHE_LINE) as line:
                        Ptr.at(fetch + line).prefetch()
                    fetch.set(fetch + stride)
                for register, place in sums.items():
                    register.store(place, c.pitch)

        # A register's shape is fixed. So steps are equal, or the short one has a sweep of its own.
        with loop(2 * a.number) as turn:
            segment, is_rest = a.table + turn // 2 * SEGMENT_WORDS, turn % 2 == 1
            length = segment[MOST_ROWS]
            steps = maximum(ceil_div(length, SIDE), 1)
            step = where(length % steps == 0, maximum(length // steps, 1), SIDE)
            rest = length % step
            depth, step = where(is_rest, rest, length - rest), where(is_rest, rest, step)
            with when((depth > 0) | ~adds.get()):
                first = Ptr.at(segment[0], word) + where(is_rest, length - rest, 0)
                left = Rows(first.of(u8), segment[1] - segment[0])
                choose(
                    rows > SIDE,
                    lambda: sweep([SIDE, rows - SIDE], left, depth, step),
                    lambda: sweep([rows], left, depth, step),
                )
                adds.set(True)
                done.set(done + depth)

    return micro_kernel(f"opweld_amx_{dtype}_{across}", word, body)


def multiply(
    t: Tiling,
    rows: Int,
    a: IndirectionBuffer,
    b: Panels,
    c: Rows,
    accumulate: Val,
    ahead: Lookahead,
    narrow: DType,
) -> None:
    """As the usual tile's."""
    _routine(narrow, t.vectors)(rows, *a, *b, *c, accumulate, *ahead)
