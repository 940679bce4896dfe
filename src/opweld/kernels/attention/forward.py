"""Attention, a micro-panel of queries at a time, so that memory is linear in the length."""

import math
from functools import cache, partial

from opweld import opset
from opweld.dsl.control import leave, loop, repeat_while, vectors, when
from opweld.dsl.function import target
from opweld.dsl.layout import Run
from opweld.dsl.maths import exp_weight
from opweld.dsl.memory import Ptr
from opweld.dsl.routine import Parameter, PointerTo, Routine
from opweld.dsl.values import Int, Val, Var, fma, lane_bits, larger, maximum, minimum, val, where
from opweld.dsl.view import Point, View, unravel
from opweld.dtypes import FLOATS, DType, boolean, i64
from opweld.ir.sizes import Size, ceil_div
from opweld.kernels.core.group import Epilogue
from opweld.kernels.core.registry import Form, kernel
from opweld.kernels.core.rows import Rows
from opweld.kernels.core.task import scratch, share
from opweld.kernels.gemm.blocking import MicroPanel
from opweld.kernels.gemm.packing import micro_panels_of, pack_panels
from opweld.kernels.gemm.tile import IndirectionBuffer, multiply
from opweld.kernels.loops.nest import count_of


def scratch_rows(dtype: DType, rows: Size, pitch: Size) -> Rows:
    return Rows(scratch(dtype, rows * pitch), pitch)


@cache
def _weights_routine(dtype: DType, width: int) -> Routine:
    """Replaces whole panels of scores with `exp(score - highest)`, and gives their sum."""

    def body(scores: Ptr, count: Val, highest: Val) -> None:
        total, paired = Var(val(0, dtype, width)), (count + width - 1) // (2 * width) * (2 * width)
        # Two panels at a time, since one exp is a long chain of dependent steps.
        for start, stop, lanes in ((0, paired, 2 * width), (paired, count, width)):
            with loop(start, stop, lanes) as key:
                weight = exp_weight((scores + key).load(lanes) - highest)
                (scores + key).store(weight)
                total.set(total + weight.fold(Val.__add__, width))
        leave(total.get().fold(Val.__add__))

    parameters: list[Parameter] = [PointerTo(dtype), i64, dtype]
    return Routine(f"opweld_weights_{dtype}_{width}", parameters, dtype, body=body)


def exponentiate(
    scores: Ptr, mask: View, row: Val, scale: float, *, safe: bool = False, seen: Int | None = None
) -> Val:
    """Turn a row of scores into unnormalised softmax weights, in place, and return their sum.

    With `safe`, a fully masked row gets zeros instead of NaN. Keys after `seen` are left out.
    """
    keys, width = mask.shape[1], target().tiling.width(scores.dtype)
    peak, seen = Var(val(-math.inf, scores.dtype, width)), keys if seen is None else seen

    def add_mask(key: Val, count: Int) -> None:
        point = Point({0: row}).along(1, key, width, count)
        score = fma((scores + key).load(width), scale, mask.load(point))
        score = where(point.mask, score, -math.inf)
        (scores + key).store(score)
        peak.set(larger(peak, score))

    vectors(keys, width, add_mask, 0, seen)
    highest = peak.get().fold(larger)
    highest = where(highest == -math.inf, 0, highest) if safe else highest
    total = _weights_routine(scores.dtype, width)(scores, seen, highest)
    return maximum(total, 1)  # it is below 1 only when there are no keys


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


def _is_finite(row: Ptr, count: Size, width: int) -> Val:
    zero = Var(val(0, row.dtype, width))
    with loop(0, count, width) as place:
        zero.set(fma((row + place).load(width), 0, zero))
    return lane_bits(zero != 0) == 0


@kernel(opset.attention, Form.ANCHOR, dtypes=FLOATS)
def attention(out: Epilogue, q: View, k: View, v: View, mask: View, *, scale: float) -> None:
    t, dtype = target().tiling, q.dtype.computed
    *batch, queries, features = out.shape
    keys, depth = k.shape[-2:]
    q, k, v = (x.broadcast((*batch, *x.shape[-2:])) for x in (q, k, v))
    mask = mask.broadcast((*batch, queries, keys))
    heads = [Run(*each) for each in enumerate(batch)]
    width, query_axis = t.width(dtype), len(batch)
    micro_panels = ceil_div(queries, t.rows)
    key_panels, value_panels = ceil_div(keys, width), ceil_div(features, width)

    matrix = partial(scratch_rows, dtype)

    packed_keys = matrix(key_panels, depth * width)
    packed_values = matrix(value_panels, keys * width)
    scores, mixed = matrix(t.rows, key_panels * width), matrix(t.rows, value_panels * width)
    spare, totals = matrix(t.rows, depth + width), scratch(dtype, t.rows)
    first_scale, scale = _split(scale)
    queries_of = micro_panels_of(q, range(query_axis), [query_axis], query_axis + 1)

    cycles = count_of(heads) * queries * key_panels * t.vectors * (depth + features + 40) // 2
    first, stop = share(count_of(heads) * micro_panels, cycles=cycles)
    with loop(first, stop) as unit:
        head, row = unit // micro_panels, unit % micro_panels * t.rows
        index, rows = unravel(head, heads), minimum(queries - row, t.rows)
        with when((unit == first) | (row == 0)):
            transposed = k.matrix(index).transposed((1, 0))
            pack_panels(transposed, packed_keys.first, width, 0, key_panels)
            pack_panels(v.matrix(index), packed_values.first, width, 0, value_panels)
        micro_panel = queries_of(MicroPanel(head, row, rows, val(0), val(depth)), spare)
        part = IndirectionBuffer.of(_scaled(micro_panel, first_scale, rows, depth, spare), depth)
        with loop(key_panels) as p:
            multiply(t, rows, part, packed_keys.row(p), scores.from_column(p * width))
        with loop(rows) as i:
            totals[i] = exponentiate(scores.row(i), mask.matrix(index), row + i, scale)
        weights, pending = IndirectionBuffer.of(scores, keys), Var(val(True, boolean))
        with repeat_while(pending.get):
            with loop(value_panels) as p:
                multiply(t, rows, weights, packed_values.row(p), mixed.from_column(p * width))
            # Unnormalised weights can overflow with huge values: normalise, and multiply again.
            pending.set(False)
            with (
                loop(rows) as i,
                when(~_is_finite(mixed.row(i), features, width) & (totals[i] > 1)),
            ):
                with loop(keys) as key:
                    scores.row(i)[key] /= totals[i]
                totals[i] = 1
                pending.set(True)
        with loop(rows) as i:
            origin, factor = Point(index | {query_axis: row + i}), 1 / totals[i]

            def store(column: Val, count: Int) -> None:
                point = origin.along(query_axis + 1, column, width, count)
                out.store(point, (mixed.row(i) + column).load(width) * factor)

            vectors(features, width, store)
