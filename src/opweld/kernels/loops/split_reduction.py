"""A long reduction, split into pieces that threads share. The shape alone decides the split.

The first phase reads memory in order, and leaves a partial result for each piece. The second
combines those, and runs the epilogue.
"""

from opweld.dsl.control import loop, vectors
from opweld.dsl.layout import Layout
from opweld.dsl.values import Int, Val, Var, minimum, val, where
from opweld.dsl.view import Point, View, unravel
from opweld.dtypes import f32, f64
from opweld.ir.sizes import ceil_div, clamp, estimate, greatest
from opweld.kernels.core.registry import Form, kernel_of
from opweld.kernels.core.task import common, phase, scratch, share
from opweld.kernels.loops.nest import count_of, sweep
from opweld.kernels.loops.row_reduction import RowReduction
from opweld.opset import reduce_sum
from opweld.opset.reductions import MONOIDS

_RUN = 64  # terms in a lane, before a float32 sum goes to float64
_WIDEST = 1024  # totals in a unit of work
_MOST_PIECES = 32


def should_split(rows: RowReduction) -> bool:
    """Whether a group is one long reduction whose rows are strided, or too few for the threads."""
    group, kept = rows.epilogue.group, count_of(rows.kept)
    if len(group.having(Form.REDUCTION)) > 1 or rows.varies(group.result):
        return False
    if not rows.within:
        return estimate(count_of(rows.reduced)) >= 4 * _RUN
    few = not isinstance(kept, int) or kept < _MOST_PIECES
    return few and estimate(rows.steps) >= 4 * _RUN


class SplitReduction:
    def __init__(self, rows: RowReduction) -> None:
        self.rows, self.epilogue, self.lanes = rows, rows.epilogue, rows.lanes
        (self.op,) = self.epilogue.group.having(Form.REDUCTION)
        self.narrow = narrow = self.op.result.dtype.computed
        self.wide = f64 if self.op.definition is reduce_sum and narrow is f32 else narrow
        self.combine = kernel_of(self.op).emit
        self.identity = MONOIDS[self.op.definition][1](narrow)
        self.kept = count_of(rows.kept)
        if rows.within:
            *outer, last = rows.reduced
            self.runs = count_of(outer) * ceil_div(last.size, _RUN * self.lanes)
            most = greatest(2 * _MOST_PIECES // greatest(self.kept, 1), 1)
            self.pieces = clamp(rows.steps // (4 * _RUN), 1, most)
        else:
            self.runs = ceil_div(count_of(rows.reduced), _RUN)
            self.pieces = clamp(self.runs // 2, 1, _MOST_PIECES)
        self.totals = common(self.wide, self.pieces * self.kept)

    def emit(self) -> None:
        with phase():
            (self._within if self.rows.within else self._across)()
        with phase():
            lanes = 1 if self.rows.within else self.lanes
            sweep(self.rows.kept, lanes, self.pieces + self.epilogue.cost, self._finish)

    def _piece(self, number: Val) -> View:
        dense = Layout.dense(tuple(run.size for run in self.rows.kept)).strides
        by_axis = {run.axis: stride for run, stride in zip(self.rows.kept, dense, strict=True)}
        layout = Layout(
            self.epilogue.shape, tuple(by_axis.get(i, 0) for i in range(len(self.epilogue.shape)))
        )
        return View(self.totals + number * self.kept, layout)

    def _runs_of(self, piece: Val) -> tuple[Val, Val]:
        return piece * self.runs // self.pieces, (piece + 1) * self.runs // self.pieces

    def _term(self, point: Point) -> Val:
        return self.epilogue.at(self.op.operands[0], point, {})

    def _within(self) -> None:
        *outer, (axis, size) = self.rows.reduced
        length, lanes = _RUN * self.lanes, self.lanes
        cycles = self.kept * (self.rows.steps * self.epilogue.cost + 20)
        with loop(*share(self.kept * self.pieces, cycles=cycles)) as unit:
            row, piece = Point(unravel(unit // self.pieces, self.rows.kept)), unit % self.pieces
            total = Var(val(self.identity, self.wide, lanes))
            with loop(*self._runs_of(piece)) as number:
                line = row.moved(unravel(number // ceil_div(size, length), outer))
                start, run = number % ceil_div(size, length) * length, Var(self._identities())

                def add(at: Val, count: Int) -> None:
                    point = line.along(axis, at, lanes, count)
                    run.set(self.combine(run, where(point.mask, self._term(point), self.identity)))

                vectors(size, lanes, add, start, minimum(start + length, size))
                total.set(self.combine(total, run.to(self.wide)))
            self._piece(piece).store(row, total.get().fold(self.combine))

    def _identities(self) -> Val:
        return val(self.identity, self.narrow, self.lanes)

    def _across(self) -> None:
        *outer, (axis, size) = self.rows.kept
        lanes, reduced, blocks = self.lanes, self.rows.reduced, ceil_div(size, _WIDEST)
        recent, totals = scratch(self.narrow, _WIDEST), scratch(self.wide, _WIDEST)
        cycles = (
            count_of(outer) * ceil_div(size, lanes) * (count_of(reduced) + 1) * self.epilogue.cost
        )
        with loop(*share(count_of(outer) * blocks * self.pieces, cycles=cycles)) as unit:
            piece, block = unit % self.pieces, unit // self.pieces
            row, start = Point(unravel(block // blocks, outer)), block % blocks * _WIDEST
            stop = minimum(start + _WIDEST, size)
            with loop(0, stop - start, lanes) as c:
                (totals + c).store(self._identities().to(self.wide))
                (recent + c).store(self._identities())
            with loop(*self._runs_of(piece)) as number:
                with loop(number * _RUN, minimum((number + 1) * _RUN, count_of(reduced))) as i:
                    line = row.moved(unravel(i, reduced))

                    def add(at: Val, count: Int) -> None:
                        place = recent + (at - start)
                        term = self._term(line.along(axis, at, lanes, count))
                        place.store(self.combine(place.load(lanes), term))

                    vectors(size, lanes, add, start, stop)
                with loop(0, stop - start, lanes) as c:
                    run = (recent + c).load(lanes).to(self.wide)
                    (totals + c).store(self.combine((totals + c).load(lanes), run))
                    (recent + c).store(self._identities())

            def keep(at: Val, count: Int) -> None:
                vector = (totals + (at - start)).load(lanes)
                self._piece(piece).store(row.along(axis, at, lanes, count), vector)

            vectors(size, lanes, keep, start, stop)

    def _finish(self, row: Point) -> None:
        total = Var(val(self.identity, self.wide, row.lanes))
        with loop(self.pieces) as piece:
            total.set(self.combine(total, self._piece(piece).load(row)))
        self.epilogue.finish(row, {self.op.result: total.to(self.narrow)})
