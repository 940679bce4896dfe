"""Attention's gradients, a block of queries at a time, so that memory is linear in the length.

The gradients of the keys and values are accumulated transposed. Then only the queries and the
incoming gradient need transposing, and never the attention weights.
"""

from functools import partial

from opweld.dsl.control import loop, vectors
from opweld.dsl.function import target
from opweld.dsl.layout import Run
from opweld.dsl.values import Int, Val, Var, fma, minimum, val
from opweld.dsl.view import Point, View, unravel
from opweld.dtypes import FLOATS
from opweld.ir.sizes import ceil_div
from opweld.kernels.attention.forward import exponentiate, scratch_rows
from opweld.kernels.core.group import Epilogue
from opweld.kernels.core.registry import Form, kernel
from opweld.kernels.core.rows import Rows
from opweld.kernels.core.task import share
from opweld.kernels.gemm.blocking import MicroPanel
from opweld.kernels.gemm.matmul import micro_panels_of, pack_panels
from opweld.kernels.gemm.tile import IndirectionBuffer, multiply
from opweld.kernels.loops.nest import count_of
from opweld.opset import transformer

_BLOCK = 48  # queries: a multiple of any tile's rows


@kernel(transformer.attention_gradients, Form.ANCHOR, dtypes=FLOATS)
def attention_gradients(
    out: Epilogue, grad: View, q: View, k: View, v: View, mask: View, *, scale: float
) -> None:
    t, dtype = target().tiling, q.dtype.computed
    (*batch, queries, depth), keys = q.shape, k.shape[-2]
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
    factors = for_keys, for_values = [matrix(key_panels, _BLOCK * width) for _ in range(2)]
    sums = [matrix(depth, wide) for _ in range(2)]
    packed_keys, mixed = matrix(depth_panels, keys * width), matrix(t.rows, depth_panels * width)
    spare = matrix(t.rows, depth + width)

    def store_row(index: dict[int, Int], row: Val, source: Rows, i: Val, *, across: bool) -> None:
        def store(column: Val, count: Int) -> None:
            point = Point(index | {row_axis: row}).along(row_axis + 1, column, width, count)
            if across:
                out.store(point, (source.row(column) + i).load(width, count, source.pitch))
            else:
                out.store(point, (source.row(i) + column).load(width))

        vectors(depth, width, store)

    def softmax_backward(index: dict[int, Int], row: Val, i: Val, place: Val) -> None:
        """From a row's scores and the gradient of its weights, the gradient of its scores."""
        factor = 1 / exponentiate(weights.row(i), mask.matrix(index), row, scale, safe=True)
        average = Var(val(0, dtype, width))
        with loop(0, keys, width) as key:
            weight = (weights.row(i) + key).load(width) * factor
            (for_values.row(key // width) + place * width).store(weight)
            average.set(fma(weight, (d_weights.row(i) + key).load(width), average))
        total = average.get().fold(Val.__add__)
        with loop(0, keys, width) as key:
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
        with loop(blocks) as block:
            top, count = block * _BLOCK, minimum(queries - block * _BLOCK, _BLOCK)
            with loop(0, count, t.rows) as below:
                row, rows = top + below, minimum(count - below, t.rows)
                for read, panels, into in zip(lefts, columns, products, strict=True):
                    micro_panel = read(MicroPanel(head, row, rows, val(0), val(depth)), spare)
                    left = IndirectionBuffer.of(micro_panel, depth)
                    with loop(key_panels) as p:
                        multiply(t, rows, left, panels.row(p), into.from_column(p * width))
                with loop(rows) as i:
                    softmax_backward(index, row + i, i, below + i)
                left = IndirectionBuffer.of(d_weights, keys)
                with loop(depth_panels) as p:
                    multiply(t, rows, left, packed_keys.row(p), mixed.from_column(p * width))
                with loop(rows) as i:
                    store_row(index, row + i, mixed, i, across=False)
            for across, panels, into in zip(blocks_across, factors, sums, strict=True):
                with loop(0, depth, t.rows) as d:
                    left = IndirectionBuffer.of(Rows(across.row(block) + d * _BLOCK, _BLOCK), count)
                    with loop(key_panels) as p:
                        part = Rows(into.row(d) + p * width, wide)
                        multiply(t, minimum(depth - d, t.rows), left, panels.row(p), part, True)
        for number, each in enumerate(sums):
            with loop(keys) as key:
                store_row(index, key + (queries + number * keys), each, key, across=True)
