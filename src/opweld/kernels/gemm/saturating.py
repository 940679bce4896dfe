"""The tile for exact products of bytes where the instruction saturates: x86's, without VNNI.

`pmaddubsw` sums two products in 16 bits. Each row of a panel takes the fastest way that is exact:

- A run of rows is summed in 16 bits, and widened once, if its activations are small enough, as most
  are after a Relu. By Cauchy and Schwarz, no sum exceeds their norm times that of the weights.
- Any other row is widened after each instruction.
- A row in which even one pair of products could saturate has its bytes widened first.

An exact sum may take its terms in any order. So there is a loop for each way, over the bits of a
mask, and no branch that would be hard to predict.
"""

from collections.abc import Sequence
from functools import cache, partial

from opweld.backend.target import MOST_ROWS, Tiling
from opweld.dsl.control import each_bit, leave, loop, vectors, when
from opweld.dsl.dots import SIGNED, UNSIGNED, ByteDot, add_short_products, as_shorts
from opweld.dsl.function import target
from opweld.dsl.memory import CACHE_LINE, Ptr, stack
from opweld.dsl.routine import PointerTo, Routine
from opweld.dsl.values import Int, Val, Var, intrinsic, lane_bits, maximum, val, where
from opweld.dtypes import i8, i16, i32, u8, u16
from opweld.kernels.core.rows import Rows
from opweld.kernels.core.task import scratch
from opweld.kernels.gemm.limits import Limits
from opweld.kernels.gemm.tile import (
    KC_BYTES,
    PREFETCH_EVERY,
    SEGMENT_WORDS,
    AddProduct,
    IndirectionBuffer,
    Lookahead,
    Panels,
    micro_kernel,
    prefetch_epilogue,
)
from opweld.opset.packed import LONG_RUN, SHORT_RUN

LEAST_PANELS = 8  # that repay the time to measure a micro-panel
_AT_ONCE = 64  # rows of a panel, which have a bit each in a mask
_SHORT_STARTS, _LONG_STARTS = 0x1111111111111111, 0x0101010101010101
_PITCH = (KC_BYTES + CACHE_LINE) // i32.bytes  # of the micro-panel's copy
_MEASURED = 32  # words at a time

Sums = dict[tuple[int, int], Var]  # by row and column


def _small_dot() -> ByteDot:
    """The instruction as it is, which cannot saturate with weights of this range."""
    return ByteDot(target().tiling.dots, UNSIGNED, (-64, 64))


def _add_small_products(a: Val, b: Val, total: Val) -> Val:
    return _small_dot().sum([(a, b)], total)


def _add_widened_products(parity: int, a: Val, b: Val, total: Val) -> Val:
    """Of the even bytes, or of the odd ones. Both at once would run out of registers."""
    x, y = as_shorts(a, UNSIGNED)[parity], as_shorts(b, SIGNED)[parity]
    return add_short_products(x.recut(i32), y.recut(i32), total)


def _gather(rows: Val, a: IndirectionBuffer, copies: Rows) -> Val:
    """Copy the segments side by side, so that runs can cross them. Returns the depth."""
    lanes, depth = target().tiling.lanes(i32), Var(0)
    with loop(a.number) as which:
        segment = a.table + which * SEGMENT_WORDS
        length = abs(segment[MOST_ROWS])
        with loop(rows) as i:
            source, copy = Ptr.at(segment[i], i32), copies.row(i) + depth
            vectors(length, lanes, lambda k, n: (copy + k).store((source + k).load(lanes, n)))
        depth.set(depth + length)
    return depth.get()


def _added(x: Val, picks: Sequence[int], others: Sequence[int]) -> Val:
    """The sums of some words with others, as pairs of u16s that stop at their largest value."""
    a, b = (x.shuffled(lanes).recut(u16) for lanes in (picks, others))
    return intrinsic("uadd.sat", a, b).recut(i32)


def _measure(rows: Val, copies: Rows, depth: Val, levels: Limits) -> None:
    """Write the level that is compared with each limit: the highest in any row or lane."""
    runs = _MEASURED // SHORT_RUN
    with loop(0, depth, _MEASURED) as k:
        short, long = (Var(val(0, u16, 2 * runs)) for _ in range(2))
        peaks = Var(val(0, u8, i32.bytes * _MEASURED))
        with loop(rows) as i:
            x = (copies.row(i) + k).load(_MEASURED)
            peaks.set(maximum(peaks, x.recut(u8)))
            quarters = (x >> 2 & 0x3F3F3F3F) + 0x01010101  # rounded up
            sums = _small_dot().add(x, quarters, val(0, i32, _MEASURED)).recut(i32)
            while sums.lanes > runs:
                sums = _added(sums, range(0, sums.lanes, 2), range(1, sums.lanes, 2))
            both = _added(sums, range(runs), [run ^ 1 for run in range(runs)])
            short.set(maximum(short, sums.recut(u16)))
            long.set(maximum(long, both.recut(u16)))
        own = [2 * run + side for run in range(runs) for side in (0, 2 * runs)]
        halves = (short.interleaved(long, [lane + half for lane in own]) for half in (0, 1))
        levels.from_row(k).runs.store(maximum(*halves))
        words = peaks.get().recut(i32)
        for shift in 16, 8:
            words = maximum(words.recut(u8), (words >> shift).recut(u8)).recut(i32)
        levels.from_row(k).rows.store(words.to(u8))


class _Tile:
    """Some rows of the copy, times a panel. The totals stay in memory, which frees registers."""

    def __init__(self, t: Tiling, height: int, c: Rows, ahead: Lookahead, fetch: Val) -> None:
        self.lanes, self.width, self.height = t.lanes(i32), t.width(i32), height
        self.columns = range(0, self.width, self.lanes)
        self.totals = {(i, j): c.row(i) + j for i in range(height) for j in self.columns}
        self.step, self.fetch = ahead.step, Var(fetch)

    def _prefetch(self, rows: int) -> None:
        Ptr.at(self.fetch).prefetch()
        self.fetch.set(self.fetch + self.step * rows // PREFETCH_EVERY)

    def _add_row(self, sums: Sums, a: Ptr, b: Ptr, k: Val, add: AddProduct) -> None:
        right = {j: (b + k * self.width + j).load(self.lanes) for j in self.columns}
        for i in range(self.height):
            left = (a + k)[i * _PITCH].splat(self.lanes)
            for j in self.columns:
                sums[i, j].set(add(left, right[j], sums[i, j]))

    def _add_runs(self, starts: Val, run: int, a: Ptr, b: Ptr) -> None:
        dot = _small_dot()
        with each_bit(starts) as first:
            for _ in range(run // PREFETCH_EVERY):
                self._prefetch(PREFETCH_EVERY)
            sums = {place: Var(val(0, i32, self.lanes)) for place in self.totals}
            with loop(run) as k:  # unrolled, it would be reordered until it ran out of registers
                self._add_row(sums, a + first, b + first * self.width, k, dot.add)
            for place, total in self.totals.items():
                total.store(total.load(self.lanes) + dot.widened(sums[place]))

    def _add_rows(self, rows: Val, large: Val, a: Ptr, b: Ptr) -> None:
        sums = {place: Var(total.load(self.lanes)) for place, total in self.totals.items()}
        with each_bit(rows & ~large) as k:
            self._prefetch(1)
            self._add_row(sums, a, b, k, _add_small_products)
        for parity in range(2):
            with each_bit(rows & large) as k:
                if parity:
                    self._prefetch(1)
                self._add_row(sums, a, b, k, partial(_add_widened_products, parity))
        for place, total in self.totals.items():
            total.store(sums[place])

    def clear(self) -> None:
        for total in self.totals.values():
            total.store(val(0, i32, self.lanes))

    def add(self, a: Ptr, b: Ptr, depth: Val, levels: Limits, limits: Limits) -> None:
        with loop(0, depth, _AT_ONCE) as first:
            level, limit = levels.from_row(first), limits.from_row(first)
            fits = level.runs.load(_AT_ONCE // 2) < limit.runs.load(_AT_ONCE // 2)
            bits = lane_bits((-fits.to(i16)).recut(i8) < 0)  # two for each limit
            rows = where(depth - first < _AT_ONCE, (1 << depth % _AT_ONCE) - 1, -1)
            short, long = bits & rows & _SHORT_STARTS, bits >> 2 & rows & _LONG_STARTS
            left, right = a + first, b + first * self.width
            self._add_runs(long, LONG_RUN, left, right)
            self._add_runs(short & ~(long * 0xFF), SHORT_RUN, left, right)
            with when((rest := rows & ~(short * 0xF | long * 0xFF)) != 0):
                large = lane_bits(level.rows.load(_AT_ONCE) > limit.rows.load(_AT_ONCE))
                self._add_rows(rest, large, left, right)


@cache
def _routine(t: Tiling) -> Routine:
    width = t.width(i32)

    def body(
        rows: Val,
        a: IndirectionBuffer,
        b: Panels,
        c: Rows,
        accumulate: Val,
        ahead: Lookahead,
        of_runs: Ptr,
        of_rows: Ptr,
        copies: Ptr,
    ) -> None:
        deepest = KC_BYTES // i32.bytes
        levels = Limits.of(stack(i32, 4 * deepest // LONG_RUN), deepest)
        depth = _gather(rows, a, Rows(copies, _PITCH))
        _measure(rows, Rows(copies, _PITCH), depth, levels)
        for height in range(t.rows, 0, -1):
            with when(rows == height):
                with loop(b.number) as p:
                    if height == t.rows:
                        prefetch_epilogue(ahead, height, p * width * i32.bytes, width * i32.bytes)
                    panel, sums = b.first + p * b.pitch, c.from_column(p * width)
                    tile = _Tile(t, height, sums, ahead, panel.address + ahead.distance)
                    with when(~accumulate):
                        tile.clear()
                    limits = Limits(of_runs + 2 * p * b.pitch, of_rows + 4 * p * b.pitch)
                    tile.add(copies, panel, depth, levels, limits)
                leave()

    name = f"opweld_saturating_tile_{t.rows}x{t.vectors}"
    return micro_kernel(name, i32, body, *map(PointerTo, (u16, u8, i32)))


def room_for_copies(t: Tiling) -> Ptr:
    return scratch(i32, t.rows * _PITCH)


def multiply_within_limits(
    t: Tiling,
    rows: Int,
    a: IndirectionBuffer,
    b: Panels,
    limits: Limits,
    c: Rows,
    accumulate: Val,
    ahead: Lookahead,
    copies: Ptr,
) -> None:
    """As `multiply`, for u8s and panels `with_limits`."""
    _routine(t)(rows, *a, *b, *c, accumulate, *ahead, *limits, copies)
