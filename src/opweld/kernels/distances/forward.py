"""`cdist`. A block of `x2` is packed with a row in each lane, and reused for every tile of `x1`.

Distances are computed from differences, to avoid cancellation. Long rows at p = 2 use a matrix
product instead, which is twice as fast. Both sides are then centred on the block, and a pair that
is still close enough to cancel is recomputed from its differences.
"""

import math
from collections.abc import Callable
from functools import partial

from opweld import opset
from opweld.dsl.control import choose, each_lane, either, loop, vectors, when
from opweld.dsl.function import target
from opweld.dsl.layout import Run
from opweld.dsl.maths import sqrt
from opweld.dsl.memory import Ptr
from opweld.dsl.values import Int, Val, Var, first_lanes, fma, minimum, val, where
from opweld.dsl.view import Point, View, unravel
from opweld.dtypes import FLOATS, f64
from opweld.ir.sizes import ceil_div, clamp, greatest, least
from opweld.kernels.core.group import Epilogue
from opweld.kernels.core.registry import Form, kernel
from opweld.kernels.core.rows import Rows
from opweld.kernels.core.task import scratch, share
from opweld.kernels.distances.p_norms import NORMS, Norm, max_abs, norm_for, smallest_exact
from opweld.kernels.gemm.blocking import MicroPanel
from opweld.kernels.gemm.packing import micro_panels_of, pack_panels
from opweld.kernels.gemm.tile import IndirectionBuffer, multiply
from opweld.kernels.loops.nest import count_of

_MOST_PANELS = 32
_LONGEST_RUN = 256  # terms in one partial sum
_LONG_ROW = 24  # the fewest columns at which a matrix product repays the centring
_CLOSE = 0.25  # a squared distance, as a share of the two squared lengths

Step = Callable[[Val, Val], Val]


def _fold_tile(
    a: list[Ptr], panel: Ptr, depth: Int, width: int, step: Step, merge: Step
) -> list[Val]:
    """Fold `step` over each row's differences from the panel. `merge` joins partial results."""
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


def _is_in_range(total: Val) -> Val:
    return (total > smallest_exact(total.dtype)) & (total < math.inf)


def _scaled(norm: Norm, fold: Callable[[Step, Step], Val]) -> Val:
    """The distance, scaled by the largest difference so that no power overflows or underflows."""
    largest = fold(max_abs, max_abs)
    total = fold(lambda total, d: norm.add(total, d / largest), Val.__add__)
    half = norm.root(sqrt(total))  # at a small p, the whole root could overflow
    return where((largest > 0) & (largest < math.inf), largest * half * half, largest)


def _one_distance(norm: Norm, a: View, b: View) -> Val:
    """The distance between two rows, vectorised along them."""
    (depth,), width = a.shape, target().tiling.width(a.dtype)
    zeros = val(0, a.dtype.computed, width)

    def fold(step: Step, merge: Step) -> Val:
        total = Var(zeros)
        with loop(0, depth, _LONGEST_RUN * width) as start:
            run = Var(zeros)

            def add(k: Val, count: Int) -> None:
                point = Point().along(0, k, width, count)
                run.set(step(run.get(), where(point.mask, a.load(point) - b.load(point), 0)))

            vectors(depth, width, add, start, minimum(start + _LONGEST_RUN * width, depth))
            total.set(merge(total.get(), run.get()))
        return total.get().fold(merge)

    plain = fold(norm.add, Val.__add__)
    return either(_is_in_range(plain), lambda: norm.root(plain), lambda: _scaled(norm, fold))


class _Distances:
    def __init__(self, out: Epilogue, x1: View, x2: View, norm: Norm) -> None:
        self.t, self.dtype = t, dtype = target().tiling, x1.dtype.computed
        self.out, self.norm = out, norm
        *batch, self.rows, self.columns = out.shape
        self.depth, self.width = depth, width = x1.shape[-1], t.width(dtype)
        self.x1, self.x2 = (x.broadcast((*batch, *x.shape[-2:])) for x in (x1, x2))
        self.batches = [Run(*each) for each in enumerate(batch)]
        self.panels = ceil_div(self.columns, width)
        fitting = t.l2_bytes // 2 // (greatest(depth, 1) * width * dtype.bytes)
        self.widest = widest = clamp(fitting, 1, least(self.panels, _MOST_PANELS))
        self.packed = Rows(scratch(dtype, widest * depth * width), depth * width)
        self.sums = Rows(scratch(dtype, t.rows * widest * width), widest * width)
        self.spare = Rows(scratch(dtype, t.rows * (depth + width)), depth + width)
        self.by_product: Val | bool = norm is NORMS[2] and (
            depth >= _LONG_ROW if isinstance(depth, int) else val(depth) >= _LONG_ROW
        )
        self.centre = scratch(dtype, depth + width)
        self.squares = (scratch(dtype, t.rows), scratch(dtype, widest * width))

    def emit(self) -> None:
        t, axis, width = self.t, len(self.batches), self.width
        micro_panels, blocks = ceil_div(self.rows, t.rows), ceil_div(self.panels, self.widest)
        rows_of = micro_panels_of(self.x1, range(axis), [axis], axis + 1)
        cycles = (
            count_of(self.batches) * self.rows * self.panels * (self.depth * self.norm.cost + 10)
        )
        first, stop = share(count_of(self.batches) * blocks * micro_panels, cycles=cycles)
        with loop(first, stop) as unit:
            which, row = unit // micro_panels // blocks, unit % micro_panels * t.rows
            index, count = unravel(which, self.batches), minimum(self.rows - row, t.rows)
            low = unit // micro_panels % blocks * self.widest
            high = minimum(low + self.widest, self.panels)
            left, right = low * width, minimum(high * width, self.columns)
            with when((unit == first) | (row == 0)):
                origin = self.packed.row(-low)
                pack_panels(self.x2.matrix(index).transposed((1, 0)), origin, width, low, high)
                choose(self.by_product, lambda: self._centre_block(high - low, right - left))
            a = rows_of(MicroPanel(which, row, count, val(0), val(self.depth)), self.spare)
            choose(
                self.by_product,
                lambda: self._multiply(a, count, high - low),
                lambda: self._subtract(a, count, high - low),
            )
            with loop(count) as i:
                start = Point(index | {axis: row + i})

                def store(column: Val, n: Int) -> None:
                    point = start.along(axis + 1, column, width, n)
                    self.out.store(point, self._finish(a.row(i), i, point, column - left))

                vectors(self.columns, width, store, left, right)

    def _subtract(self, a: Rows, count: Val, panels: Val) -> None:
        merge = max_abs if self.norm.add is max_abs else Val.__add__

        def add_up(first: Int, height: int) -> None:
            with loop(panels) as j:
                left, panel = [a.row(first + i) for i in range(height)], self.packed.row(j)
                totals = _fold_tile(left, panel, self.depth, self.width, self.norm.add, merge)
                for i, total in enumerate(totals):
                    (self.sums.row(first + i) + j * self.width).store(total)

        if not self.norm.needs_scaling:
            with when(count == self.t.rows):
                add_up(0, self.t.rows)
            with when(count < self.t.rows), loop(count) as i:
                add_up(i, 1)

    def _centre_block(self, panels: Val, columns: Val) -> None:
        width = self.width
        with loop(self.depth) as k:
            total = Var(val(0, self.dtype, width))
            with loop(panels) as j:
                total.set(total + (self.packed.row(j) + k * width).load(width))
            self.centre[k] = total.get().fold(Val.__add__) / columns.to(self.dtype)
        with loop(panels) as j:
            panel = self.packed.row(j)
            (square,) = _fold_tile(
                [self.centre], panel, self.depth, width, self.norm.add, Val.__add__
            )
            (self.squares[1] + j * width).store(square)
            with loop(self.depth) as k:
                (panel + k * width).store((panel + k * width).load(width) - self.centre[k])

    def _multiply(self, a: Rows, count: Val, panels: Val) -> None:
        width = self.width
        with loop(count) as i:
            square = Var(val(0, f64, width))

            def centre(k: Val, n: Int) -> None:
                difference = (a.row(i) + k).load(width, n) - (self.centre + k).load(width)
                centred = where(first_lanes(n, width), difference, 0)
                (self.spare.row(i) + k).store(centred)
                square.set(square + (centred * centred).to(f64))

            vectors(self.depth, width, centre)
            self.squares[0][i] = square.get().fold(Val.__add__).to(self.dtype)
        with loop(panels) as j, loop(0, self.depth, _LONGEST_RUN) as k:
            left, right = self.spare.from_column(k), self.packed.row(j) + k * width
            deep = minimum(self.depth - k, _LONGEST_RUN)
            multiply(
                self.t,
                count,
                IndirectionBuffer.of(left, deep),
                right,
                self.sums.from_column(j * width),
                k > 0,
            )

    def _finish(self, row: Ptr, i: Val, point: Point, place: Val) -> Val:
        norm, width, axis = self.norm, self.width, len(self.batches)
        if norm.needs_scaling:
            tile = partial(
                _fold_tile, [row], self.packed.first + place * self.depth, self.depth, width
            )
            return _scaled(norm, lambda step, merge: tile(step, merge)[0])
        total, floor = Var((self.sums.row(i) + place).load(width)), Var(val(0, self.dtype, width))

        def from_product() -> None:
            squares = self.squares[0][i] + (self.squares[1] + place).load(width)
            total.set(fma(total, -2, squares))
            floor.set(squares * _CLOSE)

        choose(self.by_product, from_product)
        distance = Var(norm.root(total.get()))
        if norm.may_overflow:
            doubtful = ~(_is_in_range(total) & (total >= floor)) & point.mask
            with each_lane(doubtful) as lane:
                batch = {each: point[each] for each in range(axis)}
                a = self.x1.row(batch | {axis: point[axis]})
                b = self.x2.row(batch | {axis: point[axis + 1] + lane})
                distance.set(distance.with_lane(lane, _one_distance(norm, a, b)))
        return distance.get()


def cdist(out: Epilogue, x1: View, x2: View, *, p: float) -> None:
    _Distances(out, x1, x2, norm_for(p, x1.dtype)).emit()


for _p in (None, *map(float, NORMS)):  # None matches any p
    kernel(opset.cdist, Form.ANCHOR, dtypes=FLOATS, values={"p": _p})(cdist)
