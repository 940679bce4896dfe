"""The register tile (micro-kernel): the one inner loop of matmul, convolution and attention.

Its left operand is an indirection buffer: a list of segments, each with an address for every row
and a length. So a convolution reads its windows in place, with no im2col copy.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from opweld.backend.target import MOST_ROWS, Tiling
from opweld.dsl.control import leave, loop, when
from opweld.dsl.memory import Ptr, stack
from opweld.dsl.routine import WORDS, Parameter, PointerTo, Routine
from opweld.dsl.values import Int, Val, Var, fma, val
from opweld.dtypes import DType, boolean, i64
from opweld.kernels.core.rows import Rows

PREFETCH_EVERY = 4  # rows of a panel
CACHE_LINE = 64
SEGMENT_WORDS = MOST_ROWS + 1  # the addresses, and then the length

AddProduct = Callable[[Val, Val, Val], Val]  # (left, right, total) -> total


class IndirectionBuffer(NamedTuple):
    table: Ptr
    number: Int

    @staticmethod
    def of(rows: Rows, depth: Int) -> "IndirectionBuffer":
        table = stack(i64, SEGMENT_WORDS)
        table.store(rows.addresses)
        table[MOST_ROWS] = depth
        return IndirectionBuffer(table, 1)


class Lookahead(NamedTuple):
    """What to prefetch: from `distance` bytes past each panel, and `step` further each time."""

    distance: Int = 0
    step: Int = 0


_NO_LOOKAHEAD = Lookahead()


def tile(
    height: int,
    a: IndirectionBuffer,
    panel: Ptr,
    t: Tiling,
    ahead: Lookahead,
    add_product: AddProduct,
) -> dict[tuple[int, int], Var]:
    """A few rows times one panel, in registers. Returns the accumulators by row and column."""
    dtype, lanes, width = panel.dtype, t.lanes(panel.dtype), t.width(panel.dtype)
    # Partial tiles are rare, and unrolling them would treble the compile time.
    columns, is_whole = range(0, width, lanes), height == t.rows
    totals = {(i, j): Var(val(0, dtype, lanes)) for i in range(height) for j in columns}
    unroll = PREFETCH_EVERY * (2 if len(totals) < 16 else 1)
    fetch, done = Var(panel.address + ahead.distance), Var(0)
    with loop(a.number) as which:
        segment = a.table + which * SEGMENT_WORDS
        rows, depth = [Ptr.at(segment[i], dtype) for i in range(height)], segment[MOST_ROWS]
        b, unrolled = panel + done * width, depth - depth % unroll if is_whole else 0

        def prefetch(distance: Int) -> None:
            Ptr.at(fetch).prefetch()
            fetch.set(fetch + distance)

        def step(k: Val, offset: int = 0) -> None:
            right = {j: (b + k * width + (offset * width + j)).load(lanes) for j in columns}
            for i, row in enumerate(rows):
                left = (row + k)[offset].splat(lanes)
                for j in columns:
                    totals[i, j].set(add_product(left, right[j], totals[i, j]))

        if is_whole:
            with loop(0, unrolled, unroll) as k:
                for offset in range(unroll):
                    if offset % PREFETCH_EVERY == 0:
                        prefetch(ahead.step)
                    step(k, offset)
        with loop(unrolled, depth) as k:
            prefetch(ahead.step // PREFETCH_EVERY)
            step(k)
        done.set(done + depth)
    return totals


@cache
def _tile_routine(dtype: DType, t: Tiling, add_product: AddProduct) -> Routine:
    """The tile at every height. It is compiled once, however many kernels use it."""

    def body(
        rows: Val,
        table: Ptr,
        count: Val,
        panel: Ptr,
        c: Ptr,
        c_pitch: Val,
        accumulate: Val,
        distance: Val,
        step: Val,
    ) -> None:
        for height in range(t.rows, 0, -1):
            with when(rows == height):
                totals = tile(
                    height,
                    IndirectionBuffer(table, count),
                    panel,
                    t,
                    Lookahead(distance, step),
                    add_product,
                )
                sums = [(c + c_pitch * i + j, total) for (i, j), total in totals.items()]
                with when(accumulate):
                    for place, total in sums:
                        total.set(total + place.load(total.lanes))
                for place, total in sums:
                    place.store(total)
                leave()

    data = PointerTo(dtype)
    parameters: list[Parameter] = [i64, WORDS, i64, data, data, i64, boolean, i64, i64]
    return Routine(f"opweld_tile_{tile_suffix(dtype, t, add_product)}", parameters, body=body)


def tile_suffix(dtype: DType, t: Tiling, add_product: AddProduct = fma) -> str:
    """A suffix that makes the names of routines unique to one kind of tile."""
    return f"{add_product.__name__}_{dtype}_{t.rows}x{t.vectors}"


def multiply(
    t: Tiling,
    rows: Int,
    a: IndirectionBuffer,
    panel: Ptr,
    c: Rows,
    accumulate: Val | bool = False,
    ahead: Lookahead = _NO_LOOKAHEAD,
    add_product: AddProduct = fma,
) -> None:
    """`c = a @ panel`, or `+=`, for at most one tile's rows."""
    _tile_routine(panel.dtype, t, add_product)(rows, *a, panel, *c, accumulate, *ahead)
