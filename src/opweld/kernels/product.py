"""The cache blocking and the split across threads that matmul and convolution share.

A block of the right operand's panels stays in the second-level cache while strips of the left
operand pass it, each from the first-level cache. A finished strip goes through the epilogue at
once. The depth is cut by its size alone, so results do not depend on the number of threads.
"""

from collections.abc import Callable
from typing import NamedTuple

from opweld.dsl import values
from opweld.dsl.control import loop, repeat_while, vectors, when
from opweld.dsl.function import target
from opweld.dsl.memory import Ptr
from opweld.dsl.values import Int, Val, Var, maximum, minimum, val, where
from opweld.dsl.view import Point, View
from opweld.ir import Size
from opweld.ir.sizes import ceil_div, clamp, estimate, greatest, least, round_up
from opweld.kernels.group import Formula
from opweld.kernels.task import scratch, share, threads
from opweld.kernels.tile import PREFETCH_EVERY, AddProduct, Lookahead, Rows, multiply, rows_between

_MOST_STRIPS = 32  # in a block
_MOST_PANELS = 32


class Strip(NamedTuple):
    """A few rows of the left operand, over part of the depth."""

    batch: Val
    row: Val
    rows: Val
    start: Val
    depth: Val


# Gives a strip: in place, or gathered into the spare rows, which each have a vector to overrun.
Left = Callable[[Strip, Rows], Rows]


class Extents(NamedTuple):
    batches: Size
    rows: Size
    depth: Size
    columns: Size


def blocked_product(
    out: Formula,
    extents: Extents,
    packed: View,
    left: Left,
    right: Callable[[Val], Ptr],
    locate: Callable[[Val, Val], Point],
    add_product: AddProduct,
) -> None:
    """`right(batch)` points into `packed`, and `locate(batch, row)` is a row's start in `out`."""
    dtype, width = packed.dtype, estimate(packed.shape[-1])
    t = target().tiling.with_width(dtype, width)
    batches, rows, depth, columns = extents
    panel_row, lanes = width * dtype.bytes, width & -width  # the epilogue needs a power of two
    strips, panels = ceil_div(rows, t.rows), ceil_div(columns, width)

    deepest = t.l1_bytes // 2 // (t.rows * dtype.bytes) // width * width
    chunks = greatest(ceil_div(depth, deepest), 1)
    chunk = greatest(round_up(ceil_div(depth, chunks), width), width)
    widest = clamp(t.l2_bytes // 3 // (chunk * panel_row), 1, least(panels, _MOST_PANELS))
    tall = ceil_div(strips, ceil_div(strips, _MOST_STRIPS))
    # There may be more than the cache asks for, so that a few rows can still be shared out.
    to_go_round = values.ceil_div(threads(), greatest(batches * strips, 1))
    column_blocks = maximum(ceil_div(panels, widest), minimum(to_go_round, panels))

    spare = Rows(scratch(dtype, t.rows * (deepest + width)), deepest + width)
    pitch = widest * width
    sums = Rows(scratch(dtype, t.rows * pitch * (1 if chunks == 1 else tall)), pitch)

    def epilogue_rows(part: Strip) -> list[Rows]:
        """Roughly the memory that the epilogue will go through, row by row."""
        first, second = (locate(part.batch, part.row + i) for i in (0, 1))
        return [
            rows_between(view.pointer(first.index), view.pointer(second.index))
            for view in out.addressed
            if first.axis is not None
            and view.strides[first.axis] == 1
            and len(view.layout.moving_axes) > 1
        ]

    def finish(part: Strip, c: Rows, first: Val, stop: Val) -> None:
        with loop(part.rows) as i:
            origin, row = locate(part.batch, part.row + i), c.row(i)
            axis = origin.axis
            assert axis is not None

            def store(column: Val, count: Int) -> None:
                point = origin.along(axis, origin[axis] + column, lanes, count)
                out.store(point, (row + (column - first)).load(lanes))

            vectors(columns, lanes, store, first, stop)

    def block(batch: Val, first_strip: Val, count: Val, first_panel: Val, panel_count: Val) -> None:
        with loop(0, greatest(depth, 1), chunk) as start:
            deep, is_last = minimum(depth - start, chunk), start + chunk >= depth
            b = Rows(right(batch) + (first_panel * depth + start) * width, depth * width)
            # While the strips pass, each fetches its part of the block that comes next.
            following = where(is_last, panel_count * depth - start, deep) * panel_row
            step = values.ceil_div(PREFETCH_EVERY * panel_row, count)
            with loop(count) as s:
                row = (first_strip + s) * t.rows
                part = Strip(batch, row, minimum(rows - row, t.rows), start, deep)
                c = sums if chunks == 1 else Rows(sums.row(s * t.rows), pitch)
                ahead = Lookahead(following + s * step * (deep // PREFETCH_EVERY), step)
                a, touched = left(part, spare), epilogue_rows(part)
                with loop(panel_count) as p:
                    with when(is_last):
                        for each in touched:
                            each.from_column((first_panel + p) * width).prefetch(t.rows, width)
                    into = c.from_column(p * width)
                    multiply(t, part.rows, a, b.row(p), deep, into, start > 0, ahead, add_product)
                with when(is_last):
                    stop = minimum((first_panel + panel_count) * width, columns)
                    finish(part, c, first_panel * width, stop)

    # A unit is one strip of one block. They are numbered by batch, row block, column block, strip.
    per_batch = column_blocks * strips
    per_vector = depth * greatest(rows, 4) // 2 + rows * out.cost
    first, end = share(per_batch * batches, cycles=batches * panels * t.vectors * per_vector)
    unit = Var(first)
    with repeat_while(lambda: unit < end):
        batch, within = unit // per_batch, unit % per_batch
        top = within // (column_blocks * tall) * tall
        height = minimum(strips - top, tall)
        within -= top * column_blocks
        column_block, skipped = within // height, within % height
        count = minimum(height - skipped, end - unit)
        low, high = (val(panels) * (column_block + i) // column_blocks for i in (0, 1))
        block(batch, top + skipped, count, low, high - low)
        unit.set(unit + count)
