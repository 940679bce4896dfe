"""Attention, a micro-panel of queries at a time, so that memory is linear in the length."""

import math
from functools import partial

from opweld import opset
from opweld.backend.target import Tiling
from opweld.dsl import values
from opweld.dsl.control import choose, loop, repeat_while, vectors, when
from opweld.dsl.function import target
from opweld.dsl.layout import Run
from opweld.dsl.memory import CACHE_LINE, Ptr
from opweld.dsl.values import (
    Int,
    Val,
    Var,
    first_lanes,
    lane_bits,
    minimum,
    val,
    where,
)
from opweld.dsl.view import Point, View, unravel
from opweld.dtypes import FLOATS, DType, boolean, i32
from opweld.ir.sizes import Size, ceil_div, clamp, greatest, round_up
from opweld.kernels.attention.scores import add_mask, keys_seen, scratch_rows, weigh
from opweld.kernels.core.group import Epilogue
from opweld.kernels.core.registry import Form, kernel
from opweld.kernels.core.rows import Rows
from opweld.kernels.core.task import scratch, share
from opweld.kernels.gemm.blocking import MicroPanel
from opweld.kernels.gemm.in_place import multiply_in_place
from opweld.kernels.gemm.packing import Matrix, micro_panels_of, pack_panels
from opweld.kernels.gemm.tile import IndirectionBuffer, Panels, multiply
from opweld.kernels.loops.nest import count_of


def _split(scale: float) -> tuple[float, float]:
    """Split the scale into a power of two, applied early so that no score overflows, and a rest."""
    if not (isinstance(scale, float) and 2.0**-64 < abs(scale) < 1):
        return 1, scale
    first = 2.0 ** math.floor(math.log2(abs(scale)))
    return first, scale / first


def _scaled(source: Rows, factor: float, rows: Val, depth: Size, into: Rows) -> Rows:
    if factor == 1:
        return source
    lanes = target().tiling.lanes(into.first.dtype)
    with loop(rows) as i:
        row, to = source.row(i), into.row(i)
        vectors(depth, lanes, lambda k, n: (to + k).store((row + k).load(lanes, n) * factor))
    return into


def _is_finite(first: Ptr, count: Int, width: int) -> Val:
    spoilt = Var(val(0, i32, width))

    def look(place: Val, lanes: Int) -> None:
        is_spoilt = first_lanes(lanes, width) & ((first + place).load(width) * 0 != 0)
        spoilt.set(where(is_spoilt, 1, spoilt))

    vectors(count, width, look)
    return lane_bits(spoilt != 0) == 0


def _tile_for(t: Tiling, dtype: DType, columns: Size) -> Tiling:
    """The tile that wastes the fewest lanes, if it takes as many rows as the usual one."""
    best = t.with_width(dtype, t.width_for(dtype, columns if isinstance(columns, int) else 0))
    return best if best.rows == t.rows else t


def _prefetch(row: View) -> None:
    with loop(0, row.shape[0], CACHE_LINE // row.dtype.bytes) as j:
        (row.origin + j).prefetch()


@kernel(opset.attention, Form.ANCHOR, dtypes=FLOATS)
def attention(out: Epilogue, q: View, k: View, v: View, mask: View, *, scale: float) -> None:
    """A head with one micro-panel of queries reads its keys and values in place. Others pack."""
    t, dtype = target().tiling, q.dtype.computed
    *leading, features = out.shape
    (keys, depth), width, last = k.shape[-2:], t.width(dtype), len(leading)
    k, v = (x.broadcast((*leading[:-1], *x.shape[-2:])) for x in (k, v))
    q, mask = q.broadcast((*leading, depth)), mask.broadcast((*leading, keys))
    # Heads that share their keys and values are just more queries.
    head_axes = [axis for axis in range(last - 1) if (k.strides[axis], v.strides[axis]) != (0, 0)]
    row_axes = [axis for axis in range(last) if axis not in head_axes]
    heads, queries = (
        [Run(axis, leading[axis]) for axis in axes if leading[axis] != 1]
        for axes in (head_axes, row_axes)
    )
    height = count_of(queries)
    micro_panels = ceil_div(height, t.rows)
    value_tile = _tile_for(t, dtype, features)
    value_width = value_tile.width(dtype)
    key_panels, value_panels = ceil_div(keys, width), ceil_div(features, value_width)
    is_short = height <= t.rows if isinstance(height, int) else val(height) <= t.rows

    matrix, packs = partial(scratch_rows, dtype), clamp(micro_panels - 1, 0, 1)
    packed_keys = matrix(packs * key_panels, depth * width)
    packed_values = matrix(packs * value_panels, keys * value_width)
    # The padding keeps rows from the same sets of the cache.
    scores = matrix(t.rows, key_panels * width + CACHE_LINE // dtype.bytes)
    mixed = matrix(t.rows, round_up(value_panels * value_width, width))
    spare = matrix(t.rows, depth + width)
    totals, may_skip = scratch(dtype, t.rows), Var(val(False, boolean))
    first_scale, scale = _split(scale)
    queries_of = micro_panels_of(q, head_axes, row_axes, last)

    work = greatest(height, t.rows) * key_panels * t.vectors * (depth + features + 40) // 2
    first, stop = share(count_of(heads) * micro_panels, cycles=count_of(heads) * work)
    with loop(first, stop) as unit:
        head, number = unit // micro_panels, unit % micro_panels
        index, row = unravel(head, heads), number * t.rows
        rows, seen = minimum(height - row, t.rows), Var(keys)
        own_keys, own_values = k.matrix(index).transposed((1, 0)), v.matrix(index)
        micro_panel = queries_of(MicroPanel(head, row, rows, val(0), val(depth)), spare)
        own_queries = _scaled(micro_panel, first_scale, rows, depth, spare)

        def locate(i: Val) -> dict[int, Int]:
            return index | unravel(row + i, queries)

        def score_in_place() -> None:
            multiply_in_place(rows, own_queries, Matrix.of(own_keys), scores)

        def score_by_panels() -> None:
            is_masked = mask.strides[-1] != 0
            with when((unit == first) | (number == 0)):
                pack_panels(own_keys, packed_keys.first, width, 0, key_panels)
                pack_panels(own_values, packed_values.first, value_width, 0, value_panels)
                if is_masked:  # a hidden NaN or infinity still spoils the result
                    may_skip.set(
                        _is_finite(packed_keys.first, key_panels * depth * width, width)
                        & _is_finite(packed_values.first, value_panels * keys * value_width, width)
                    )
            if is_masked:
                with when(may_skip):
                    seen.set(keys_seen(lambda i: mask.row(locate(i)), rows, keys, width))
            panels = Panels(*packed_keys, values.ceil_div(seen, width))
            multiply(t, rows, IndirectionBuffer.of(own_queries, depth), panels, scores)

        def mix_in_place() -> None:
            multiply_in_place(rows, scores, Matrix.of(own_values), mixed)

        def mix_by_panels() -> None:
            panels = Panels(*packed_values, value_panels)
            multiply(value_tile, rows, IndirectionBuffer.of(scores, seen), panels, mixed)

        choose(is_short, score_in_place, score_by_panels)
        # In two loops, so that no row's exponentials wait for its maximum.
        # They also prefetch, a little for each row, since a burst of prefetches would stall.
        following, each = unravel(head + 1, heads), packs * ceil_div(keys, greatest(height, 1))
        with loop(rows) as i:
            totals[i] = add_mask(scores.row(i), mask.row(locate(i)), scale, seen)
            _prefetch(out.view.row(locate(i)))
        with loop(rows) as i:
            _prefetch(q.row(locate(i + t.rows)))
            with loop((row + i) * each, minimum((row + i + 1) * each, keys)) as key:
                for x in (k, v):
                    _prefetch(x.row(following | {last - 1: key}))
            totals[i] = weigh(scores.row(i), seen, totals[i])
        pending = Var(val(True, boolean))
        with repeat_while(pending.get):
            choose(is_short, mix_in_place, mix_by_panels)
            # Unnormalised weights can overflow with huge values: normalise, and multiply again.
            pending.set(False)
            with (
                when(~_is_finite(mixed.first, rows * mixed.pitch, width), rarely=True),
                loop(rows) as i,
                when(~_is_finite(mixed.row(i), features, width) & (totals[i] > 1)),
            ):
                with loop(seen) as key:
                    scores.row(i)[key] /= totals[i]
                totals[i] = 1
                pending.set(True)
        with loop(rows) as i:
            origin, factor = Point(locate(i)), 1 / totals[i]

            def store(column: Val, count: Int) -> None:
                point = origin.along(last, column, width, count)
                out.store(point, (mixed.row(i) + column).load(width) * factor)

            vectors(features, width, store)
