"""`cdist`, from the differences themselves, so that close points lose nothing to cancellation.

A block of `x2` is packed with its rows across the lanes, and strips of `x1` pass it.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from opweld import opset
from opweld.dsl.control import loop, vectors, when
from opweld.dsl.function import target
from opweld.dsl.layout import Run
from opweld.dsl.memory import Ptr
from opweld.dsl.values import Int, Val, Var, any_lane, minimum, val, where
from opweld.dsl.view import Point, View, unravel
from opweld.dtypes import FLOATS
from opweld.ir.sizes import ceil_div, clamp, greatest, least
from opweld.kernels.group import Formula
from opweld.kernels.matmul import pack_panels, strips_of
from opweld.kernels.nest import count_of
from opweld.kernels.norms import NORMS, Norm, any_norm, larger_size
from opweld.kernels.product import Strip
from opweld.kernels.registry import Form, kernel
from opweld.kernels.task import scratch, share
from opweld.kernels.tile import Rows

_MOST_PANELS = 32
_LONGEST_RUN = 256  # terms that are added one after another
_VECTORS = 2

Step = Callable[[Val, Val], Val]


def _fold_tile(
    a: list[Ptr], panel: Ptr, depth: Int, width: int, step: Step, merge: Step
) -> list[Val]:
    """For each row, `step` over its differences from the panel's columns. `merge` joins runs."""
    zeros = val(0, panel.dtype, width)
    totals = [Var(zeros) for _ in a]
    with loop(0, depth, _LONGEST_RUN) as start:
        runs = [Var(zeros) for _ in a]
        with loop(start, minimum(start + _LONGEST_RUN, depth)) as k:
            right = (panel + k * width).load(width)
            for row, run in zip(a, runs, strict=True):
                run.set(step(run.get(), row[k] - right))
        for total, run in zip(totals, runs, strict=True):
            total.set(merge(total.get(), run.get()))
    return [total.get() for total in totals]


def _scaled_distances(norm: Norm, row: Ptr, panel: Ptr, depth: Int, width: int) -> Val:
    """By way of the largest difference, so that no power overflows or vanishes."""
    (largest,) = _fold_tile([row], panel, depth, width, larger_size, larger_size)
    (total,) = _fold_tile(
        [row], panel, depth, width, lambda total, d: norm.add(total, d / largest), Val.__add__
    )
    return where((largest > 0) & (largest < math.inf), largest * norm.root(total), largest)


def _distances(out: Formula, x1: View, x2: View, norm: Norm, *, scaled: bool = False) -> None:
    t, dtype = target().tiling, x1.dtype.computed
    *batch, rows, columns = out.shape
    depth, row_axis, width = x1.shape[-1], len(batch), _VECTORS * t.lanes(dtype)
    x1, x2 = (x.broadcast((*batch, *x.shape[-2:])) for x in (x1, x2))
    batches = [Run(*each) for each in enumerate(batch)]
    height = t.rows * t.vectors // _VECTORS * 5 // 6  # the differences need registers too
    strips, panels = ceil_div(rows, height), ceil_div(columns, width)
    panel_bytes = greatest(depth, 1) * width * dtype.bytes
    widest = clamp(t.l2_bytes // 4 // panel_bytes, 1, least(panels, _MOST_PANELS))
    blocks = ceil_div(panels, widest)
    packed = Rows(scratch(dtype, widest * depth * width), depth * width)
    sums = Rows(scratch(dtype, height * widest * width), widest * width)
    spare = Rows(scratch(dtype, height * (depth + width)), depth + width)
    strip_of = strips_of(x1, range(row_axis), [row_axis], row_axis + 1)
    merge = larger_size if norm.add is larger_size else Val.__add__

    def add_up(a: Rows, first: Int, count: int, panel_count: Val) -> None:
        with loop(panel_count) as j:
            left = [a.row(first + i) for i in range(count)]
            for i, total in enumerate(
                _fold_tile(left, packed.row(j), depth, width, norm.add, merge)
            ):
                (sums.row(first + i) + j * width).store(total)

    def finish(a: Rows, i: Val, point: Point, place: Val) -> Val:
        rescue = partial(
            _scaled_distances, norm, a.row(i), packed.first + place * depth, depth, width
        )
        if scaled:
            return rescue()
        total = (sums.row(i) + place).load(width)
        distance = Var(norm.root(total))
        if norm.may_overflow:
            limits = np.finfo(dtype.numpy)
            safe = (total > float(limits.tiny / limits.eps)) & (total < math.inf)
            with when(any_lane(~safe & point.mask)):
                distance.set(where(safe, distance, rescue()))
        return distance.get()

    cycles = count_of(batches) * rows * panels * (depth * norm.cost + 10)
    first, stop = share(count_of(batches) * blocks * strips, cycles=cycles)
    with loop(first, stop) as unit:
        which, row = unit // strips // blocks, unit % strips * height
        index, count = unravel(which, batches), minimum(rows - row, height)
        low = unit // strips % blocks * widest
        high = minimum(low + widest, panels)
        with when((unit == first) | (row == 0)):
            origin = packed.first + low * -packed.pitch
            pack_panels(x2.matrix(index).transposed((1, 0)), origin, width, low, high)
        a = strip_of(Strip(which, row, count, val(0), val(depth)), spare)
        if not scaled:
            with when(count == height):
                add_up(a, 0, height, high - low)
            with when(count < height), loop(count) as i:
                add_up(a, i, 1, high - low)
        with loop(count) as i:
            start = Point(index | {row_axis: row + i})

            def store(column: Val, n: Int) -> None:
                point = start.along(row_axis + 1, column, width, n)
                out.store(point, finish(a, i, point, column - low * width))

            vectors(columns, width, store, low * width, minimum(high * width, columns))


@kernel(opset.cdist, Form.ANCHOR, dtypes=FLOATS)
def cdist(out: Formula, x1: View, x2: View, *, p: float) -> None:
    _distances(out, x1, x2, any_norm(val(p, x1.dtype.computed)), scaled=True)


def tuned_cdist(out: Formula, x1: View, x2: View, *, p: float) -> None:
    _distances(out, x1, x2, NORMS[p])


for _p in NORMS:
    kernel(opset.cdist, Form.ANCHOR, dtypes=FLOATS, values={"p": float(_p)})(tuned_cdist)
