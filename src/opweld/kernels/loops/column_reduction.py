"""Reductions along outer axes, with vectors across the rows that lie side by side."""

from collections.abc import Iterator
from contextlib import contextmanager

from opweld.backend.target import Tiling
from opweld.dsl.control import loop, vectors
from opweld.dsl.layout import Layout
from opweld.dsl.memory import Ptr
from opweld.dsl.values import Int, Val, Var, minimum, val
from opweld.dsl.view import Point, View, unravel
from opweld.dtypes import f32
from opweld.ir.sizes import at_most, ceil_div, clamp, estimate, hinted
from opweld.kernels.core.task import common, phase, scratch, share
from opweld.kernels.loops.nest import count_of, lanes_for, sweep
from opweld.kernels.loops.reduction import Known, Monoid, Reduction

_RUN = 64  # terms in a lane, before a float32 sum goes to float64
_WIDEST = 1024  # totals in a unit of work
_MOST_PIECES = 32

_Range = tuple[Val, Val]


class ColumnReduction:
    def __init__(self, reduction: Reduction, tiling: Tiling) -> None:
        self.reduction, self.epilogue = reduction, reduction.epilogue
        lanes = 2 * tiling.lanes(f32)  # two accumulators hide the latency of an addition
        self.lanes = lanes_for(reduction.kept[-1].size if reduction.kept else 1, lanes)
        self.length = count_of(reduction.reduced)

    def should_split(self) -> bool:
        """Whether it is one long reduction. A split changes the rounding, so hints have no say."""
        if len(self.reduction.ops) > 1 or self.reduction.varies(self.reduction.result):
            return False
        with hinted({}):
            return estimate(self.length) >= 4 * _RUN

    def in_blocks(self) -> None:
        """Each vector of rows gets all its passes, with its totals in registers."""
        cost = self.length * (2 * self.epilogue.cost) + 20
        sweep(self.reduction.kept, self.lanes, cost, self._block, piece=1)

    def split(self) -> None:
        _Pieces(self.reduction, self.lanes).emit()

    @contextmanager
    def _each(self, rows: Point) -> Iterator[Point]:
        with loop(self.length) as position:
            yield rows.moved(unravel(position, self.reduction.reduced))

    def _block(self, rows: Point) -> None:
        reduction, epilogue, known = self.reduction, self.epilogue, Known()
        for number, ops in enumerate(reduction.passes):
            monoids = {op: Monoid.of(op, self.length) for op in ops}
            totals = {op: Var(monoids[op].start(rows.lanes)) for op in ops}
            with self._each(rows) as point:
                here = dict(known)
                for op, total in totals.items():
                    term = epilogue.at(op.operands[0], point, here)
                    total.set(monoids[op].combine(total, term.to(total.dtype)))
            known |= {op.result: totals[op].get().to(monoids[op].narrow) for op in ops}
            for x in reduction.statistics(number):
                epilogue.at(x, rows, known)
        if reduction.varies(reduction.result):
            with self._each(rows) as point:
                epilogue.finish(point, known)
        else:
            epilogue.finish(rows, known)


class _Pieces:
    """A long reduction, split into pieces that threads share.

    The first phase reads memory in order, and leaves a partial result for each piece. The second
    combines those, and runs the epilogue.
    """

    def __init__(self, reduction: Reduction, lanes: int) -> None:
        self.epilogue, self.lanes = reduction.epilogue, lanes
        self.kept, self.reduced = reduction.kept, reduction.reduced
        (self.op,), self.length = reduction.ops, count_of(self.reduced)
        self.monoid = Monoid.of(self.op, self.length)
        self.runs = ceil_div(self.length, _RUN)
        self.pieces = clamp(self.runs // 2, 1, _MOST_PIECES)
        self.totals = common(self.monoid.wide, self.pieces * count_of(self.kept))

    def emit(self) -> None:
        with phase():
            self._reduce()
        with phase():
            sweep(self.kept, self.lanes, self.pieces + self.epilogue.cost, self._finish)

    def _piece(self, number: Val) -> View:
        dense = Layout.dense(tuple(run.size for run in self.kept)).strides
        by_axis = {run.axis: stride for run, stride in zip(self.kept, dense, strict=True)}
        layout = Layout(
            self.epilogue.shape, tuple(by_axis.get(i, 0) for i in range(len(self.epilogue.shape)))
        )
        return View(self.totals + number * count_of(self.kept), layout)

    def _reduce(self) -> None:
        *outer, (axis, size) = self.kept
        combine, identity, narrow, wide = self.monoid
        lanes, blocks, pieces = self.lanes, ceil_div(size, _WIDEST), self.pieces
        recent, totals = scratch(narrow, _WIDEST), scratch(wide, _WIDEST)
        cycles = count_of(outer) * ceil_div(size, lanes) * (self.length + 1) * self.epilogue.cost
        with loop(*share(count_of(outer) * blocks * pieces, cycles=cycles)) as unit:
            piece, block = unit % pieces, unit // pieces
            row, start = Point(unravel(block // blocks, outer)), block % blocks * _WIDEST
            stop = minimum(start + _WIDEST, size)
            with loop(0, stop - start, lanes) as c:
                (totals + c).store(self.monoid.start(lanes))
                (recent + c).store(val(identity, narrow, lanes))
            with loop(piece * self.runs // pieces, (piece + 1) * self.runs // pieces) as number:
                lines = number * _RUN, minimum((number + 1) * _RUN, self.length)
                self._add_lines(row, lines, (start, stop), recent)
                with loop(0, stop - start, lanes) as c:
                    run = (recent + c).load(lanes).to(wide)
                    (totals + c).store(combine((totals + c).load(lanes), run))
                    (recent + c).store(val(identity, narrow, lanes))

            def keep(at: Val, count: Int) -> None:
                vector = (totals + (at - start)).load(lanes)
                self._piece(piece).store(row.along(axis, at, lanes, count), vector)

            vectors(size, lanes, keep, start, stop)

    def _add_lines(self, row: Point, lines: _Range, columns: _Range, totals: Ptr) -> None:
        (axis, size), lanes = self.kept[-1], self.lanes

        def added(total: Val, line: Val, at: Int, count: Int) -> Val:
            point = row.moved(unravel(line, self.reduced)).along(axis, at, lanes, count)
            return self.monoid.combine(total, self.epilogue.at(self.op.operands[0], point, {}))

        if at_most(size, lanes):  # one vector, which can stay in registers
            total = Var(totals.load(lanes))
            with loop(*lines) as line:
                total.set(added(total, line, 0, size))
            totals.store(total)
            return
        with loop(*lines) as line:

            def add(at: Val, count: Int) -> None:
                place = totals + (at - columns[0])
                place.store(added(place.load(lanes), line, at, count))

            vectors(size, lanes, add, *columns)

    def _finish(self, row: Point) -> None:
        total = Var(self.monoid.start(row.lanes))
        with loop(self.pieces) as piece:
            total.set(self.monoid.combine(total, self._piece(piece).load(row)))
        self.epilogue.finish(row, {self.op.result: total.to(self.monoid.narrow)})
