"""Attention's gradients, a block of queries at a time, so that memory is linear in the length.

The gradients of the keys and values are accumulated transposed. Then only the queries and the
incoming gradient need transposing, and never the attention weights. A block skips the last keys if
the mask hides them from all its queries, as padding and causal masks do.
"""

import math
from functools import partial

from opweld.dsl import values
from opweld.dsl.control import loop, vectors, when
from opweld.dsl.function import target
from opweld.dsl.layout import Layout, Run
from opweld.dsl.values import Int, Val, Var, fma, lane_bits, minimum, val, where
from opweld.dsl.view import Point, View, unravel
from opweld.dtypes import FLOATS, boolean
from opweld.ir.sizes import Size, ceil_div
from opweld.kernels.attention.scores import add_mask, keys_seen, scratch_rows, weigh
from opweld.kernels.core.group import Epilogue
from opweld.kernels.core.registry import Form, kernel
from opweld.kernels.core.rows import Rows
from opweld.kernels.core.task import share
from opweld.kernels.gemm.blocking import MicroPanel
from opweld.kernels.gemm.packing import micro_panels_of, pack_panels
from opweld.kernels.gemm.tile import IndirectionBuffer, Panels, multiply
from opweld.kernels.loops.nest import count_of
from opweld.opset import transformer

_BLOCK = 64  # queries


def _sum_of_squares(pair: list[Rows], count: Size, width: int) -> Val:
    totals = [Var(val(0, each.first.dtype, width)) for each in pair]
    with loop(0, count * pair[0].pitch, width) as place:
        for each, total in zip(pair, totals, strict=True):
            x = (each.first + place).load(width)
            total.set(fma(x, x, total))
    return (totals[0] + totals[1]).fold(Val.__add__)


def _keys_needed(mask: View, top: Val, rows: Val, bound: Val, width: int) -> Int:
    """For the mask's rows from `top`. `bound` is over any score.

    If a score may be infinite or NaN, hidden keys count too: their weight of 0 does not stop a NaN.
    """
    keys = mask.shape[1]
    if mask.strides[1] == 0:
        return keys
    rows = val(1) if mask.strides[0] == 0 else rows
    seen = keys_seen(lambda i: mask.row({0: top + i}), rows, keys, width)
    is_spoilt = Var(val(False, boolean, width))
    with when(seen < keys), loop(top, top + rows) as row:

        def look(key: Val, count: Int) -> None:
            point = Point({0: row}).along(1, key, width, count)
            is_spoilt.set(is_spoilt | point.mask & ~(mask.load(point) + bound < math.inf))

        vectors(keys, width, look, 0, seen)
    return where(lane_bits(is_spoilt) == 0, seen, keys)


@kernel(transformer.attention_gradients, Form.WHOLE, dtypes=FLOATS)
def attention_gradients(
    out: Epilogue, grad: View, q: View, k: View, v: View, mask: View, *, scale: float
) -> None:
    t, dtype = target().tiling, q.dtype.computed
    (*batch, queries, depth), keys = q.shape, k.shape[-2]
    d_q, *d_k_and_v = out.results
    mask = mask.broadcast((*batch, queries, keys))
    heads, width, row_axis = [Run(*each) for each in enumerate(batch)], t.width(dtype), len(batch)
    key_panels, depth_panels = ceil_div(keys, width), ceil_div(depth, width)
    blocks, wide = ceil_div(queries, _BLOCK), key_panels * width

    matrix = partial(scratch_rows, dtype)

    # In each pair, the first is for q and k, and the second for grad and v.
    lefts = [micro_panels_of(x, range(row_axis), [row_axis], row_axis + 1) for x in (q, grad)]
    columns = [matrix(key_panels, depth * width) for _ in range(2)]
    blocks_across = [matrix(blocks, depth * _BLOCK) for _ in range(2)]
    products = weights, d_weights = [matrix(t.rows, wide) for _ in range(2)]
    # The spare row keeps the panels in different sets of the cache.
    factors = for_keys, for_values = [matrix(key_panels, (_BLOCK + 1) * width) for _ in range(2)]
    sums = [matrix(depth, wide) for _ in range(2)]
    packed_keys, mixed = matrix(depth_panels, keys * width), matrix(t.rows, depth_panels * width)
    spare = matrix(t.rows, depth + width)

    def store_row(into: View, index: dict[int, Int], row: Val, by_panel: Rows) -> None:
        def store(column: Val, count: Int) -> None:
            point = Point(index | {row_axis: row}).along(row_axis + 1, column, width, count)
            into.store(point, by_panel.row(column // width).load(width))

        vectors(depth, width, store)

    def softmax_backward(index: dict[int, Int], row: Val, i: Val, place: Val, seen: Int) -> None:
        """From a row's scores and the gradient of its weights, the gradient of its scores."""
        highest = add_mask(weights.row(i), mask.row(index | {row_axis: row}), scale, seen)
        # A fully masked row gets zeros instead of NaN.
        factor = 1 / weigh(weights.row(i), seen, where(highest == -math.inf, 0, highest))
        average = Var(val(0, dtype, width))
        with loop(0, seen, width) as key:
            weight = (weights.row(i) + key).load(width) * factor
            (for_values.row(key // width) + place * width).store(weight)
            average.set(fma(weight, (d_weights.row(i) + key).load(width), average))
        total = average.get().fold(Val.__add__)
        with loop(0, seen, width) as key:
            weight = (for_values.row(key // width) + place * width).load(width)
            d_score = weight * ((d_weights.row(i) + key).load(width) - total) * scale
            (d_weights.row(i) + key).store(d_score)
            (for_keys.row(key // width) + place * width).store(d_score)

    cycles = count_of(heads) * queries * key_panels * t.vectors * (5 * depth + 60) // 2
    with loop(*share(count_of(heads), cycles=cycles)) as head:
        index = unravel(head, heads)
        pack_panels(k.matrix(index), packed_keys.first, width, 0, depth_panels)
        for x, panels in zip((k, v), columns, strict=True):
            pack_panels(x.matrix(index).transposed((1, 0)), panels.first, width, 0, key_panels)
        for x, panels in zip((q, grad), blocks_across, strict=True):
            pack_panels(x.matrix(index).transposed((1, 0)), panels.first, _BLOCK, 0, blocks)
        with loop(0, depth * wide, width) as place:
            for each in sums:
                (each.first + place).store(val(0, dtype, width))
        squares = _sum_of_squares(columns, key_panels, width)
        squares += _sum_of_squares(blocks_across, blocks, width)
        bound = squares * (4 + abs(val(scale, dtype)))  # by the Cauchy-Schwarz inequality
        with loop(blocks) as block:
            top, count = block * _BLOCK, minimum(queries - block * _BLOCK, _BLOCK)
            seen = _keys_needed(mask.matrix(index), top, count, bound, width)
            seen_panels = values.ceil_div(val(seen), width)
            with loop(0, count, t.rows) as below:
                row, rows = top + below, minimum(count - below, t.rows)
                for read, panels, into in zip(lefts, columns, products, strict=True):
                    micro_panel = read(MicroPanel(head, row, rows, val(0), val(depth)), spare)
                    left = IndirectionBuffer.of(micro_panel, depth)
                    multiply(t, rows, left, Panels(*panels, seen_panels), into)
                with loop(rows) as i:
                    softmax_backward(index, row + i, i, below + i, seen)
                left = IndirectionBuffer.of(d_weights, seen)
                multiply(t, rows, left, Panels(*packed_keys, depth_panels), mixed)
                with loop(rows) as i:
                    store_row(d_q, index, row + i, Rows(mixed.row(i), width))
            for across, panels, into in zip(blocks_across, factors, sums, strict=True):
                with loop(seen_panels) as p, loop(0, depth, t.rows) as d:
                    left = IndirectionBuffer.of(Rows(across.row(block) + d * _BLOCK, _BLOCK), count)
                    part = Rows(into.row(d) + p * width, wide)
                    multiply(t, minimum(depth - d, t.rows), left, panels.row(p), part, True)
        # Packing transposes them in registers.
        for result, each in zip(d_k_and_v, sums, strict=True):
            by_key = View(each.first, Layout((keys, depth), (1, wide)))
            pack_panels(by_key, packed_keys.first, width, 0, depth_panels)
            with loop(keys) as key:
                store_row(result, index, key, packed_keys.from_column(key * width))
