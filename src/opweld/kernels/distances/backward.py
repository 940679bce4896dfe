"""The gradient of `cdist`.

Long rows are vectorised along the columns. A block of `x1` is paired with `x2` a chunk at a time,
and each pair's weights are computed first. Short rows would leave such vectors mostly empty, so
they are vectorised across the rows of `x2`.
"""

from functools import partial, reduce

from opweld import opset
from opweld.dsl.control import choose, each_lane, either, loop, repeat_while, vectors, when
from opweld.dsl.function import target
from opweld.dsl.layout import Run
from opweld.dsl.maths import sqrt, twice_the_sign
from opweld.dsl.memory import Ptr
from opweld.dsl.values import Int, Val, Var, fma, lane_bits, minimum, val, where
from opweld.dsl.view import Point, View, unravel
from opweld.dtypes import FLOATS
from opweld.ir.sizes import ceil_div, round_up
from opweld.kernels.core.group import Epilogue
from opweld.kernels.core.registry import ANY_DTYPE, Form, kernel
from opweld.kernels.core.task import scratch, share
from opweld.kernels.distances.p_norms import NORMS, Norm, max_abs, norm_for, smallest_exact
from opweld.kernels.loops.nest import count_of

_CHUNK, _SHORT_CHUNK = 128, 1024  # rows of x2
_SHORT_ROW = 4  # columns
_BLOCK = 96  # rows of x1 in a block
_CLOSE = 0.25  # a distance, as a share of the length of the centred row of x1

Index = dict[int, Int]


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

    def add(self, panel: Val, row: Int, vector: Val) -> None:
        self.at(panel, row).store(self.load(panel, row) + vector)

    def fill(self, matrix: View, first: Val, count: Val, centre: "_Panels | None" = None) -> Val:
        """Load those rows minus `centre`, with 0 for -0. Returns whether all are finite."""
        probe = Var(val(0, self.memory.dtype, self.lanes))
        with loop(count) as i:

            def move(column: Val, n: Int) -> None:
                point = Point({0: first + i}).along(1, column, self.lanes, n)
                panel = column // self.lanes
                vector = where(point.mask, matrix.load(point), 0).splat(self.lanes)
                self.at(panel, i).store(vector - centre.load(panel, 0) if centre else vector + 0)
                probe.set(max_abs(probe.get(), vector))

            vectors(self.columns, self.lanes, move)
        return probe.get().fold(max_abs) * 0 == 0


class _Gradient:
    def __init__(
        self, out: Epilogue, grad: View, x1: View, x2: View, dist: View, norm: Norm
    ) -> None:
        self.out, self.grad, self.dist, self.norm = out, grad, dist, norm
        *batch, self.rows, self.columns = out.shape
        self.x1, self.x2 = (x.broadcast((*batch, *x.shape[-2:])) for x in (x1, x2))
        self.batches, self.axis = [Run(*each) for each in enumerate(batch)], len(batch)
        self.t, self.dtype = t, dtype = target().tiling, x1.dtype.computed
        self.others, self.lanes = 0 if norm is NORMS[0] else x2.shape[-2], t.lanes(dtype)
        self.zeros = val(0, dtype, self.lanes)
        self.height = t.rows * t.vectors // (3 if norm.cost == 1 else 6)
        self.own, self.totals, self.theirs = (_Panels(x1, n) for n in (_BLOCK, _BLOCK, _CHUNK))
        planes = len(norm.weights(self.zeros, self.zeros))
        self.weights = [scratch(dtype, _BLOCK * _CHUNK) for _ in range(planes)]
        # A stored distance of a half type is rounded, and may then equal no difference.
        self.remeasures = norm.add is max_abs and dtype is not x1.dtype

    def emit(self) -> None:
        tiles, columns = ceil_div(self.rows, self.height), self.columns
        per_row = (self.others + 1) * round_up(columns, _SHORT_ROW) * self.norm.cost // self.lanes
        units = count_of(self.batches) * tiles
        first, stop = share(units, cycles=units * self.height * per_row)
        is_short = columns <= _SHORT_ROW if isinstance(columns, int) else val(columns) <= _SHORT_ROW
        unit = Var(first)
        with repeat_while(lambda: unit < stop):
            index, top = unravel(unit // tiles, self.batches), unit % tiles * self.height
            taken = minimum(minimum(tiles - unit % tiles, stop - unit), _BLOCK // self.height)
            count = minimum(taken * self.height, self.rows - top)
            with loop(self.totals.count) as panel, loop(count) as i:
                self.totals.at(panel, i).store(self.zeros)
            block = (index, top, count)
            choose(is_short, lambda: self._short_rows(*block), lambda: self._long_rows(*block))
            with loop(count) as i:
                row = Point(index | {self.axis: top + i})

                def store(column: Val, n: Int) -> None:
                    point = row.along(self.axis + 1, column, self.lanes, n)
                    self.out.store(point, self.totals.load(column // self.lanes, i))

                vectors(columns, self.lanes, store)
            unit.set(unit + taken)

    def _pairs(self, index: Index, row: Val, other: Val, count: Int) -> Point:
        return Point(index | {self.axis: row}).along(self.axis + 1, other, self.lanes, count)

    def _weights(self, pairs: Point, distance: Val) -> list[Val]:
        g = self.grad.load(pairs).to(self.dtype)
        return self.norm.weights(g.splat(self.lanes), distance.splat(self.lanes))

    def _short_rows(self, index: Index, top: Val, count: Val) -> None:
        x1, x2, lanes = self.x1.matrix(index), self.x2.matrix(index), self.lanes
        columns = [scratch(self.dtype, _SHORT_CHUNK) for _ in range(_SHORT_ROW)]

        def element(matrix: View, row: Val, k: int) -> Val:
            return either(
                val(self.columns) > k,
                lambda: matrix.pointer({0: row, 1: k}).load(),
                lambda: self.zeros[0],
            )

        with loop(0, self.others, _SHORT_CHUNK) as start:
            chunk = minimum(self.others - start, _SHORT_CHUNK)
            for k, column in enumerate(columns):
                with loop(chunk) as j:
                    column[j] = element(x2, start + j, k)
            with loop(count) as i:
                left = [element(x1, top + i, k) for k in range(_SHORT_ROW)]
                sums = [Var(self.zeros) for _ in left]

                def add(j: Val, n: Int) -> None:
                    pairs = self._pairs(index, top + i, start + j, n)
                    ds = [a - (b + j).load(lanes) for a, b in zip(left, columns, strict=True)]
                    largest = reduce(max_abs, ds, self.zeros)
                    weights = self._weights(
                        pairs, largest if self.remeasures else self.dist.load(pairs)
                    )
                    self._add_slopes(sums, ds, weights, pairs.mask)

                vectors(chunk, lanes, add)
                for k, total in enumerate(sums):
                    with when(val(self.columns) > k):
                        place = self.totals.at(val(k // lanes), i) + k % lanes
                        place[0] += total.get().fold(Val.__add__)

    def _add_slopes(self, sums: list[Var], ds: list[Val], weights: list[Val], real: Val) -> None:
        for total, d in zip(sums, ds, strict=True):
            total.set(where(real, self.norm.add_slope(total.get(), d, *weights), total))

    def _long_rows(self, index: Index, top: Val, count: Val) -> None:
        own_finite = self.own.fill(self.x1.matrix(index), top, count)
        with loop(0, self.others, _CHUNK) as start:
            chunk = minimum(self.others - start, _CHUNK)
            finite = own_finite & self.theirs.fill(self.x2.matrix(index), start, chunk)
            with loop(count) as i:

                def weigh(j: Val, n: Int) -> None:
                    pairs = self._pairs(index, top + i, start + j, n)
                    distance = self._largest(i, j, n) if self.remeasures else self.dist.load(pairs)
                    for plane, w in zip(self.weights, self._weights(pairs, distance), strict=True):
                        (plane + i * _CHUNK + j).store(w)

                vectors(chunk, self.lanes, weigh)
            whole = where(finite, count - count % self.height, 0)
            with loop(self.own.count) as panel:
                with loop(0, whole, self.height) as first:
                    self._tile(panel, first, self.height, chunk, finite=True)
                with loop(whole, count) as first:
                    self._tile(panel, first, 1, chunk, finite=False)

    def _largest(self, i: Val, j: Val, count: Int) -> Val:
        found = Var(self.zeros)
        with loop(count) as lane:
            largest = Var(self.zeros)
            with loop(self.own.count) as panel:
                difference = self.own.load(panel, i) - self.theirs.load(panel, j + lane)
                largest.set(max_abs(largest.get(), difference))
            found.set(found.with_lane(lane, largest.get().fold(max_abs)))
        return found.get()

    def _tile(self, panel: Val, first: Val, height: int, chunk: Val, *, finite: bool) -> None:
        doubled = finite and self.norm is NORMS[1]
        left = [self.own.load(panel, first + i) for i in range(height)]
        sums = [Var(self.zeros) for _ in left]
        factors = [plane + first * _CHUNK for plane in self.weights]
        with loop(chunk) as j:
            right = self.theirs.load(panel, j)
            for i, total in enumerate(sums):
                d, pair = left[i] - right, [plane[j + i * _CHUNK] for plane in factors]
                if doubled:
                    total.set(fma(twice_the_sign(d), pair[0], total))
                else:
                    total.set(self.norm.add_slope(total.get(), d, *pair))
        for i, total in enumerate(sums):
            self.totals.add(panel, first + i, total * 0.5 if doubled else total)


def _is_extreme(w: Val) -> Val:
    return (abs(w) > 1 / smallest_exact(w.dtype)) | (abs(w) < smallest_exact(w.dtype))


class _EuclideanGradient(_Gradient):
    """With weights w = g / D, the sum of w · (a - b) is a · Σw minus a matrix product.

    Both sides are centred first. Pairs that are still close enough to cancel, or whose weights are
    extreme, are left out of the product and computed from their differences.
    """

    def _add_slopes(self, sums: list[Var], ds: list[Val], weights: list[Val], real: Val) -> None:
        g, distance = weights
        w, exactly = g / distance, partial(super()._add_slopes, sums, ds, weights, real)

        def with_one_division() -> None:
            for total, d in zip(sums, ds, strict=True):
                total.set(where(real, fma(d, w, total), total))

        choose(lane_bits(_is_extreme(w) & (g != 0) & real) == 0, with_one_division, exactly)

    def _long_rows(self, index: Index, top: Val, count: Val) -> None:
        x1, x2, lanes = self.x1.matrix(index), self.x2.matrix(index), self.lanes
        weights, centre, smallest = self.weights[0], self._centre(x2), smallest_exact(self.dtype)
        near, sums = scratch(self.dtype, _BLOCK), scratch(self.dtype, _BLOCK)
        self.own.fill(x1, top, count, centre)
        with loop(count) as i:
            square = Var(self.zeros)
            with loop(self.own.count) as panel:
                square.set(fma(self.own.load(panel, i), self.own.load(panel, i), square))
            near[i] = sqrt(square.get().fold(Val.__add__) + smallest) * _CLOSE
        with loop(0, self.others, _CHUNK) as start:
            chunk = minimum(self.others - start, _CHUNK)
            self.theirs.fill(x2, start, chunk, centre)
            with loop(count) as i:
                total = Var(self.zeros)

                def weigh(j: Val, n: Int) -> None:
                    pairs = self._pairs(index, top + i, start + j, n)
                    distance = self.dist.load(pairs).splat(lanes)
                    g, divisor = self._weights(pairs, distance)
                    w = g / divisor
                    close = ((distance < near[i]) | _is_extreme(w)) & (g != 0)
                    far = where(close | ~pairs.mask, 0, w)
                    (weights + i * _CHUNK + j).store(far)
                    total.set(total + far)
                    with each_lane(close & pairs.mask) as lane:
                        self._add_pair(
                            x1.row({0: top + i}),
                            x2.row({0: start + j + lane}),
                            i,
                            g[lane],
                            divisor[lane],
                        )

                vectors(chunk, lanes, weigh)
                sums[i] = total.get().fold(Val.__add__)
            highest = 3 * self.height
            tiers = [
                (highest, count - count % highest),
                (self.height, count - count % self.height),
                (1, count),
            ]
            with loop(self.own.count) as panel:
                done: Int = 0
                for height, stop in tiers:
                    with loop(done, stop, height) as first:
                        self._product(panel, first, height, chunk, sums)
                    done = stop

    def _centre(self, x2: View) -> _Panels:
        """The mean of a few evenly spaced rows of `x2`."""
        centre, samples = _Panels(x2, 1), minimum(self.others, 16)

        def average(column: Val, n: Int) -> None:
            total = Var(self.zeros)
            with loop(samples) as j:
                point = Point({0: j * (self.others // samples)}).along(1, column, self.lanes, n)
                total.set(total + where(point.mask, x2.load(point), 0))
            centre.at(column // self.lanes, 0).store(total / samples.to(self.dtype))

        vectors(self.columns, self.lanes, average)
        return centre

    def _add_pair(self, a: View, b: View, i: Val, g: Val, distance: Val) -> None:
        def add(column: Val, n: Int) -> None:
            point = Point().along(0, column, self.lanes, n)
            self.totals.add(column // self.lanes, i, (a.load(point) - b.load(point)) / distance * g)

        vectors(self.columns, self.lanes, add)

    def _product(self, panel: Val, first: Val, height: int, chunk: Val, sums: Ptr) -> None:
        totals, factors = [Var(self.zeros) for _ in range(height)], self.weights[0] + first * _CHUNK
        with loop(chunk) as j:
            right = self.theirs.load(panel, j)
            for i, total in enumerate(totals):
                total.set(fma(factors[j + i * _CHUNK], right, total))
        for i, total in enumerate(totals):
            self.totals.add(
                panel, first + i, fma(self.own.load(panel, first + i), sums[first + i], -total)
            )


def cdist_backward(out: Epilogue, grad: View, x1: View, x2: View, dist: View, *, p: float) -> None:
    kind = _EuclideanGradient if p == 2 else _Gradient
    kind(out, grad, x1, x2, dist, norm_for(p, x1.dtype)).emit()


for _p in (None, *map(float, NORMS)):  # None matches any p
    kernel(opset.cdist_backward, Form.ANCHOR, dtypes=FLOATS, inputs=[ANY_DTYPE], values={"p": _p})(
        cdist_backward
    )
