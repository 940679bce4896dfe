"""`cdist_backward`, with vectors along the columns.

A block of rows of `x1` meets `x2` a chunk at a time. What depends only on a pair of rows is worked
out first, so that the inner loop is a difference and a multiply-add.
"""

from opweld import opset
from opweld.dsl.control import loop, repeat_while, vectors
from opweld.dsl.function import target
from opweld.dsl.layout import Run
from opweld.dsl.memory import Ptr
from opweld.dsl.values import Int, Val, Var, minimum, val, where
from opweld.dsl.view import Point, View, unravel
from opweld.dtypes import FLOATS
from opweld.ir.sizes import ceil_div
from opweld.kernels.group import Formula
from opweld.kernels.nest import count_of
from opweld.kernels.norms import NORMS, Norm, any_norm, larger_size
from opweld.kernels.registry import ANY_DTYPE, Form, kernel
from opweld.kernels.task import scratch, share

_CHUNK = 128  # rows of x2
_MOST_STRIPS = 8  # in a block


class _Panels:
    """Some rows in scratch, in panels one vector wide, whose spare lanes are zeros."""

    def __init__(self, like: View, rows: int) -> None:
        self.columns, self.rows = like.shape[-1], rows + 1  # so that panels share no cache set
        self.lanes = target().tiling.lanes(like.dtype)
        self.count = ceil_div(self.columns, self.lanes)
        self.memory = scratch(like.dtype.computed, self.count * self.rows * self.lanes)

    def at(self, panel: Val, row: Int) -> Ptr:
        return self.memory + (panel * self.rows + row) * self.lanes

    def load(self, panel: Val, row: Int) -> Val:
        return self.at(panel, row).load(self.lanes)

    def fill(self, matrix: View, first: Val, count: Val) -> None:
        with loop(count) as i:

            def move(column: Val, n: Int) -> None:
                point = Point({0: first + i}).along(1, column, self.lanes, n)
                self.at(column // self.lanes, i).store(where(point.mask, matrix.load(point), 0))

            vectors(self.columns, self.lanes, move)


def _gradient(out: Formula, grad: View, x1: View, x2: View, dist: View, norm: Norm) -> None:
    t, dtype = target().tiling, x1.dtype.computed
    *batch, rows, columns = out.shape
    others, row_axis, lanes = x2.shape[-2], len(batch), t.lanes(dtype)
    x1, x2 = (x.broadcast((*batch, *x.shape[-2:])) for x in (x1, x2))
    batches = [Run(*each) for each in enumerate(batch)]
    zeros = val(0, dtype, lanes)
    planes = len(norm.weights(zeros, zeros))
    height = t.rows * t.vectors // (2 if norm is NORMS[2] else 3 if norm.cost == 1 else 6)
    tallest, strips = _MOST_STRIPS * height, ceil_div(rows, height)
    own, totals, theirs = _Panels(x1, tallest), _Panels(x1, tallest), _Panels(x2, _CHUNK)
    weights = [scratch(dtype, tallest * _CHUNK) for _ in range(planes)]
    # A stored distance of a half type is rounded, and may then equal no difference.
    remeasured = norm.add is larger_size and dtype is not x1.dtype

    def largest_differences(i: Val, j: Val, n: Int) -> Val:
        found = Var(zeros)
        with loop(n) as lane:
            largest = Var(zeros)
            with loop(own.count) as panel:
                difference = own.load(panel, i) - theirs.load(panel, j + lane)
                largest.set(larger_size(largest.get(), difference))
            found.set(found.with_lane(lane, largest.get().fold(larger_size)))
        return found.get()

    def weigh(index: dict[int, Int], top: Val, count: Val, start: Val, chunk: Val) -> None:
        with loop(count) as i:

            def one(j: Val, n: Int) -> None:
                point = Point(index | {row_axis: top + i}).along(row_axis + 1, start + j, lanes, n)
                distance = largest_differences(i, j, n) if remeasured else dist.load(point)
                g = grad.load(point).to(dtype).splat(lanes)
                for plane, w in zip(weights, norm.weights(g, distance.splat(lanes)), strict=True):
                    (plane + i * _CHUNK + j).store(w)

            vectors(chunk, lanes, one)

    def tile(panel: Val, first: Val, count: int, chunk: Val) -> None:
        left = [own.load(panel, first + i) for i in range(count)]
        sums = [Var(zeros) for _ in left]
        factors = [plane + first * _CHUNK for plane in weights]
        with loop(chunk) as j:
            right = theirs.load(panel, j)
            for i, total in enumerate(sums):
                pair = (plane[j + i * _CHUNK] for plane in factors)
                total.set(norm.add_slope(total.get(), left[i] - right, *pair))
        for i, total in enumerate(sums):
            totals.at(panel, first + i).store(totals.load(panel, first + i) + total)

    def block(index: dict[int, Int], top: Val, count: Val) -> None:
        own.fill(x1.matrix(index), top, count)
        with loop(own.count) as panel, loop(count) as i:
            totals.at(panel, i).store(zeros)
        with loop(0, others if planes else 0, _CHUNK) as start:
            chunk, whole = minimum(others - start, _CHUNK), count - count % height
            theirs.fill(x2.matrix(index), start, chunk)
            weigh(index, top, count, start, chunk)
            with loop(own.count) as panel:
                with loop(0, whole, height) as first:
                    tile(panel, first, height, chunk)
                with loop(whole, count) as first:
                    tile(panel, first, 1, chunk)
        with loop(count) as i:
            row = Point(index | {row_axis: top + i})

            def store(column: Val, n: Int) -> None:
                out.store(
                    row.along(row_axis + 1, column, lanes, n), totals.load(column // lanes, i)
                )

            vectors(columns, lanes, store)

    cycles = count_of(batches) * rows * (others + 1) * (own.count * norm.cost + 1)
    first, stop = share(count_of(batches) * strips, cycles=cycles)
    unit = Var(first)
    with repeat_while(lambda: unit < stop):
        strip = unit % strips
        taken = minimum(minimum(strips - strip, stop - unit), _MOST_STRIPS)
        top = strip * height
        block(unravel(unit // strips, batches), top, minimum(taken * height, rows - top))
        unit.set(unit + taken)


@kernel(opset.cdist_backward, Form.ANCHOR, dtypes=FLOATS, inputs=[ANY_DTYPE])
def cdist_backward(out: Formula, grad: View, x1: View, x2: View, dist: View, *, p: float) -> None:
    _gradient(out, grad, x1, x2, dist, any_norm(val(p, x1.dtype.computed)))


def tuned_cdist_backward(out: Formula, *operands: View, p: float) -> None:
    grad, x1, x2, dist = operands
    _gradient(out, grad, x1, x2, dist, NORMS[p])


for _p in NORMS:
    kernel(
        opset.cdist_backward,
        Form.ANCHOR,
        dtypes=FLOATS,
        inputs=[ANY_DTYPE],
        values={"p": float(_p)},
    )(tuned_cdist_backward)
