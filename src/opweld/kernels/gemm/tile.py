"""The register tile (micro-kernel): the one inner loop of matmul, convolution and attention.

Its left operand is an indirection buffer: a list of segments, each with an address for every row
and a length. So a convolution reads its windows in place, with no im2col copy. A negative length
stands for that many zeros, which are skipped.
"""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import islice, product
from typing import Any, NamedTuple

from opweld.backend.target import MOST_ROWS, Tiling
from opweld.dsl.control import leave, loop, when
from opweld.dsl.memory import CACHE_LINE, Ptr, stack
from opweld.dsl.outer_products import operands
from opweld.dsl.routine import WORDS, Parameter, PointerTo, Routine
from opweld.dsl.values import Int, Val, Var, fma, maximum, minimum, val
from opweld.dtypes import DType, boolean, f32, i64, u8
from opweld.kernels.core.rows import Rows

KC_BYTES = 3072  # of a micro-panel's row, at most. Any tile's rows then fit any L1 cache
PREFETCH_EVERY = 4  # rows of a panel
_STREAM_AHEAD = 1536  # bytes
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


class Panels(NamedTuple):
    """Packed panels of the right operand, `pitch` elements apart."""

    first: Ptr
    pitch: Int = 0
    number: Int = 1


class Lookahead(NamedTuple):
    """What to prefetch: from `distance` bytes past each panel, and `step` further each time.

    `touched` has an address and a pitch, in bytes, for each of the epilogue's `tensors`.
    """

    distance: Int = 0
    step: Int = 0
    touched: Int = 0
    tensors: Int = 0
    drift: Int = 0  # by which the distance grows from one panel to the next


NO_LOOKAHEAD = Lookahead()


def side_by_side(t: Tiling, height: int) -> int:
    """How many panels a tile takes at once. A short one needs several, to hide the FMA latency."""
    return 1 if t.vectors == 1 else max(min(3 * t.rows // 4 // height, -(-4 // height)), 1)


def tile(
    height: int,
    a: IndirectionBuffer,
    panels: Sequence[Ptr],
    number: Val,
    t: Tiling,
    ahead: Lookahead,
    add_product: AddProduct,
    used: int = 0,
) -> dict[tuple[int, int, int], Var]:
    """A few rows times some panels, in registers. Returns the sums by row, panel and column.

    `number` counts the panels that these rows have met before. With `used`, it sums only that many
    columns of each.
    """
    dtype = panels[0].dtype.computed
    lanes, width = t.lanes(dtype), t.width(dtype)
    columns = {j: min(lanes, (used or width) - j) for j in range(0, used or width, lanes)}
    # Partial tiles are rare or bound by memory, and unrolling them would treble the compile time.
    is_unrolled = height == t.rows and panels[0].dtype is dtype
    places = product(range(height), range(len(panels)), columns)
    totals = {place: Var(val(0, dtype, columns[place[-1]])) for place in places}
    unroll = PREFETCH_EVERY * (2 if len(totals) < 16 else 1)
    # Often enough that four micro-panels between them prefetch every line of a wide panel.
    every = PREFETCH_EVERY // (2 if width * dtype.bytes > CACHE_LINE else 1)
    at_once = min(lanes, every) if (by_lane := t.takes_lanes(dtype)) else 1
    fetch, done = Var(panels[0].address + ahead.distance + number * ahead.drift), Var(0)
    with loop(a.number) as which:
        segment = a.table + which * SEGMENT_WORDS
        rows, length = [Ptr.at(segment[i], dtype) for i in range(height)], segment[MOST_ROWS]
        depth = maximum(length, 0)
        starts = [panel + done * width for panel in panels]
        unrolled = depth - depth % unroll if is_unrolled else 0

        def prefetch(distance: Int) -> None:
            Ptr.at(fetch).prefetch()
            fetch.set(fetch + distance)

        def take_steps(k: Val, offsets: range) -> None:
            for p, b in enumerate(starts):

                def right(offset: int, j: int) -> Val:
                    return (b + k * width + (offset * width + j)).load(columns[j])  # noqa: B023

                left, firsts = [row + k for row in rows], list(columns)
                for i, j, x, y in operands(left, offsets, firsts, right, lanes, by_lane=by_lane):
                    x = x if y.lanes == lanes else x.shuffled(range(y.lanes))
                    totals[i, p, j].set(add_product(x, y, totals[i, p, j]))

        if is_unrolled:
            # The next micro-panel usually follows this one. Two panels prefetch all its lines.
            upcoming = rows[-1] + depth + number % 2 * (CACHE_LINE // dtype.bytes)
            with loop(0, unrolled, unroll) as k:
                for offset in range(0, unroll, at_once):
                    if offset % every == 0:
                        prefetch(ahead.step // (PREFETCH_EVERY // every))
                    if offset % PREFETCH_EVERY == 0:
                        (upcoming + k * height + offset * height).prefetch()
                    take_steps(k, range(offset, offset + at_once))
        with loop(unrolled, depth) as k:
            if len(panels) == 1:
                prefetch(ahead.step // PREFETCH_EVERY)
            elif panels[0].dtype is not dtype:  # widening leaves fewer loads in flight
                for b, line in product(starts, range(0, width * panels[0].dtype.bytes, CACHE_LINE)):
                    ((b + k * width).of(u8) + (_STREAM_AHEAD + line)).prefetch(level=1)
            take_steps(k, range(1))
        done.set(done + maximum(length, -length))
    return totals


def add_or_store(sums: Sequence[tuple[Ptr, Var]], accumulate: Val) -> None:
    with when(accumulate):
        for place, total in sums:
            total.set(total + place.load(total.lanes))
    for place, total in sums:
        place.store(total)


def prefetch_epilogue(ahead: Lookahead, rows: int, first: Val, size: int) -> None:
    touched = Ptr.at(ahead.touched, i64)
    with loop(0, 2 * ahead.tensors, 2) as each:
        lines = Rows(Ptr.at(touched[each]) + first, touched[each + 1])
        for i, j in product(range(rows), range(0, size, CACHE_LINE)):
            (lines.row(i) + j).prefetch()


def micro_kernel(name: str, stored: DType, body: Callable[..., None], *extra: Parameter) -> Routine:
    """A routine that takes `multiply`'s operands, flattened, and then any of its own."""

    def regroup(rows: Val, *flat: Any) -> None:
        rest = iter(flat)

        def take(kind: Any) -> object:
            return kind(*islice(rest, len(kind._fields)))

        a, b, c = take(IndirectionBuffer), take(Panels), take(Rows)
        body(rows, a, b, c, next(rest), take(Lookahead), *rest)

    factors: list[Parameter] = [i64, WORDS, i64, PointerTo(stored), i64, i64]
    sums: list[Parameter] = [PointerTo(stored.computed), i64, boolean]
    return Routine(name, [*factors, *sums, *[i64] * len(NO_LOOKAHEAD), *extra], body=regroup)


@cache
def _tile_routine(stored: DType, t: Tiling, add_product: AddProduct, used: int) -> Routine:
    """The tile at every height, or its first `used` columns at full height. Kernels share it."""
    dtype, width = stored.computed, t.width(stored)

    def body(
        rows: Val, a: IndirectionBuffer, b: Panels, c: Rows, accumulate: Val, ahead: Lookahead
    ) -> None:
        count = val(b.number)

        def sweep(height: int, group: int) -> None:
            with loop(0, count, group) as first:
                if height == t.rows:
                    panel_row = width * dtype.bytes
                    prefetch_epilogue(ahead, height, first * panel_row, panel_row)
                # Past the end, the last panel is done again, to the same place.
                numbers = [first, *(minimum(first + p, count - 1) for p in range(1, group))]
                panels = [b.first + number * b.pitch for number in numbers]
                totals = tile(height, a, panels, first, t, ahead, add_product, used)
                sums = [
                    (c.first + numbers[p] * width + c.pitch * i + j, total)
                    for (i, p, j), total in totals.items()
                ]
                add_or_store(sums, accumulate)
            leave()

        for height in [t.rows] if used else range(t.rows, 0, -1):
            with when(rows == height):
                group = side_by_side(t, height)
                for few in (1, 2) if group > 2 else ():
                    with when(count == few):  # a small layer, whose panels need not be repeated
                        sweep(height, few)
                sweep(height, group)

    name = f"opweld_tile_{tile_suffix(stored, t, add_product)}{f'_{used}' if used else ''}"
    return micro_kernel(name, stored, body)


def usual_tiles(t: Tiling) -> list[Routine]:
    """Those that nearly every large model needs."""
    widths = (t.lanes(f32) * vectors for vectors in (t.vectors, t.wide[1]) if vectors)
    return [_tile_routine(f32, t.with_width(f32, width), fma, 0) for width in widths]


def tile_suffix(dtype: DType, t: Tiling, add_product: AddProduct = fma) -> str:
    """A suffix that makes the names of routines unique to one kind of tile."""
    return f"{add_product.__name__}_{dtype}_{t.rows}x{t.vectors}"


def multiply(
    t: Tiling,
    rows: Int,
    a: IndirectionBuffer,
    b: Ptr | Panels,
    c: Rows,
    accumulate: Val | bool = False,
    ahead: Lookahead = NO_LOOKAHEAD,
    add_product: AddProduct = fma,
    used: int = 0,
) -> None:
    """`c = a @ b`, or `+=`, for at most one tile's rows. `b` is one panel, or several.

    A tile of full height can leave out all but the first `used` columns.
    """
    b = b if isinstance(b, Panels) else Panels(b)
    _tile_routine(b.first.dtype, t, add_product, used)(rows, *a, *b, *c, accumulate, *ahead)
