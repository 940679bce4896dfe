"""Reductions along the axis that is innermost in memory, with vectors along each row.

A row is cut into segments of a fixed length, whose totals are combined in order. One thread may do
that for a block of rows, or all threads may share a row: the bits are the same.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from opweld.backend.target import Tiling
from opweld.dsl.control import loop, vectors
from opweld.dsl.layout import Run
from opweld.dsl.memory import Ptr
from opweld.dsl.shuffles import fold_groups
from opweld.dsl.values import Int, Val, Var, minimum, val, where
from opweld.dsl.view import Point, unravel
from opweld.dtypes import f32
from opweld.ir import Operation, Size, Value
from opweld.ir.sizes import at_most, ceil_div, clamp, estimate, greatest, round_up
from opweld.kernels.core.task import common, phase, scratch, share
from opweld.kernels.loops.nest import count_of, lanes_for, stretches
from opweld.kernels.loops.reduction import Known, Monoid, Reduction

_SEGMENT = 4096  # elements
_BLOCK = 3072  # elements in a block of rows, which stays in the L1 cache between passes
_LEAST_BLOCK_LANES = 8
_FEW_ROWS = 8

_Body = Callable[[Point, Known], None]


class _Segment(NamedTuple):
    """A range of a row's lines, and a range of each line."""

    lines: tuple[Int, Int]
    span: tuple[Int, Int]


class _Row(NamedTuple):
    """Where a row is, what earlier passes found out about it, and where they save values."""

    point: Point
    known: Known
    saved: Mapping[Value, Ptr]
    later: Point | None = None  # a row of the next block


@contextmanager
def _ranges(size: Size, step: Size) -> Iterator[tuple[Int, Int]]:
    if at_most(size, step):
        yield 0, size
        return
    with loop(0, size, step) as start:
        yield start, minimum(start + step, size)


class RowReduction:
    def __init__(self, reduction: Reduction, tiling: Tiling) -> None:
        self.reduction, self.epilogue, lanes = reduction, reduction.epilogue, tiling.lanes(f32)
        *self.outer, (self.axis, self.size) = reduction.reduced
        self.block_lanes = max(lanes, _LEAST_BLOCK_LANES)
        self.lanes = lanes_for(self.size, lanes * tiling.chains)
        self.short_lanes = self.lanes if isinstance(self.size, int) else min(lanes, self.lanes)
        self.total_lanes = min(self.short_lanes, max(lanes // 2, 2))  # of a segment's total
        self.rows, self.lines = count_of(reduction.kept), count_of(self.outer)
        self.pitch = round_up(self.size, self.short_lanes)
        self.length = self.lines * self.pitch
        self.segment_lines = greatest(_SEGMENT // greatest(self.size, 1), 1)
        self.steps = steps = self.lines * ceil_div(self.size, self.lanes)
        self.monoids = {op: Monoid.of(op, steps) for op in reduction.ops}
        self.saved = reduction.worth_saving()
        self.spilled = [x for x in self.saved if not reduction.fits_result(x, self.saved)]
        self.cycles = self.rows * (
            steps * self.epilogue.cost * tiling.chains // 2 + 10
        )  # of a pass

    def should_split(self) -> bool:
        """Whether the rows are long, and too few for the threads."""
        if estimate(self.length) < 4 * _SEGMENT:
            return False
        if not self.reduction.varies(self.reduction.result) and len(self.reduction.passes) == 1:
            return not isinstance(self.rows, int) or self.rows < 4 * _FEW_ROWS
        # Many rows would leave the cache between one pass and the next.
        return estimate(self.rows) == 1 or at_most(self.rows, _FEW_ROWS - 1)

    def in_blocks(self) -> None:
        """Each pass covers several rows, so that their latencies overlap.

        Their totals are then folded together, and give a vector of statistics.
        """
        reduction, epilogue = self.reduction, self.epilogue
        *outer, last = reduction.kept or [Run(self.axis, 1)]
        most = clamp(_BLOCK // greatest(self.length, 1), 1, self.block_lanes)
        height = 1 if last.size == 1 else most
        lanes = 1 if height == 1 else self.block_lanes
        saved = {x: scratch(x.dtype.computed, height * self.length) for x in self.spilled}
        totals = {
            op: scratch(self.monoids[op].wide, lanes * self.total_lanes) for op in self.monoids
        }
        statistics: dict[Value, Ptr] = {}
        units = share(self.rows, cycles=2 * self.cycles)
        with stretches(*units, last.size, height) as (number, start, stop):
            first = Point(unravel(number, outer))
            block = first.moved({last.axis: start})
            block = block if lanes == 1 else first.along(last.axis, start, lanes, stop - start)

            @contextmanager
            def each_row() -> Iterator[tuple[Val, _Row]]:
                with loop(1 if lanes == 1 else stop - start) as i:
                    point = first.moved({last.axis: start + i})
                    places = {x: place + i * self.length for x, place in saved.items()}
                    later = first.moved({last.axis: start + i + height})
                    found = {x: each[i] for x, each in statistics.items()}
                    yield i, _Row(point, found, places, later)

            known: Known = {}
            for count, ops in enumerate(reduction.passes):
                with each_row() as (i, row):
                    for op, total in self._reduce_row(count, row).items():
                        (totals[op] + i * total.lanes).store(total)
                for op in ops:
                    known[op.result] = self._fold(op, totals[op], lanes)
                for x in reduction.statistics(count):
                    statistics[x] = scratch(x.dtype.computed, lanes)
                    statistics[x].store(epilogue.at(x, block, known).splat(lanes))
            if reduction.varies(reduction.result):
                with each_row() as (_, row):
                    self._write(row, _Segment((0, self.lines), (0, self.size)))
            else:
                epilogue.finish(block, known)

    def split(self) -> None:
        """Each pass is a phase, in which threads share the segments of all rows."""
        reduction, passes = self.reduction, len(self.reduction.passes)
        spans = greatest(ceil_div(self.size, _SEGMENT), 1)
        segments = spans * greatest(ceil_div(self.lines, self.segment_lines), 1)
        saved = {x: common(x.dtype.computed, self.rows * self.length) for x in self.spilled}
        totals = {
            op: common(monoid.wide, self.rows * segments * self.total_lanes)
            for op, monoid in self.monoids.items()
        }

        def total_at(op: Operation, row: Val, segment: Val) -> Ptr:
            return totals[op] + (row * segments + segment) * self.total_lanes

        def row_after(count: int, number: Val) -> _Row:
            point, known = Point(unravel(number, reduction.kept)), Known()
            for earlier, ops in enumerate(reduction.passes[:count]):
                for op in ops:
                    monoid = self.monoids[op]
                    total = Var(monoid.start(self.total_lanes))
                    with loop(segments) as i:
                        total.set(monoid.combine(total, total_at(op, number, i).load(total.lanes)))
                    known[op.result] = total.get().fold(monoid.combine).to(monoid.narrow)
                for x in reduction.statistics(earlier):
                    self.epilogue.at(x, point, known)
            return _Row(point, known, {x: at + number * self.length for x, at in saved.items()})

        for count in range(passes + reduction.varies(reduction.result)):
            with phase():
                units = share(self.rows * segments, cycles=self.cycles)
                with stretches(*units, segments) as (number, start, stop):
                    row = row_after(count, number)
                    with loop(start, stop) as i:
                        line, at = i // spans * self.segment_lines, i % spans * _SEGMENT
                        lines = line, minimum(line + self.segment_lines, self.lines)
                        segment = _Segment(lines, (at, minimum(at + _SEGMENT, self.size)))
                        if count == passes:
                            self._write(row, segment)
                        else:
                            for op, total in self._reduce(count, row, segment).items():
                                total_at(op, number, i).store(total)
        if not reduction.varies(reduction.result):
            with phase(), loop(*share(self.rows, cycles=self.rows * segments * 4)) as number:
                row = row_after(passes, number)
                self.epilogue.finish(row.point, row.known)

    def _fold(self, op: Operation, totals: Ptr, rows: int) -> Val:
        """A lane for each of the rows whose totals lie one after another."""
        monoid, width = self.monoids[op], self.total_lanes
        if rows == 1:
            return totals.load(width).fold(monoid.combine).to(monoid.narrow)
        parts = [(totals + i * rows).load(rows) for i in range(width)]
        return fold_groups(parts, monoid.combine).to(monoid.narrow)

    def _reduce_row(self, number: int, row: _Row) -> Mapping[Operation, Val]:
        if at_most(self.lines, self.segment_lines) and at_most(self.size, _SEGMENT):
            return self._reduce(number, row, _Segment((0, self.lines), (0, self.size)))
        ops = self.reduction.passes[number]
        totals = {op: Var(self.monoids[op].start(self.total_lanes)) for op in ops}
        with _ranges(self.lines, self.segment_lines) as lines, _ranges(self.size, _SEGMENT) as span:
            for op, part in self._reduce(number, row, _Segment(lines, span)).items():
                totals[op].set(self.monoids[op].combine(totals[op], part))
        return totals

    def _reduce(self, number: int, row: _Row, segment: _Segment) -> dict[Operation, Val]:
        ops, widths = self.reduction.passes[number], sorted({self.lanes, self.short_lanes})
        totals = {(op, lanes): self._accumulator(op, lanes) for op in ops for lanes in widths}

        def accumulate(point: Point, known: Known) -> None:
            for op in ops:
                (combine, identity, _, wide), total = self.monoids[op], totals[op, point.lanes]
                term = self.epilogue.at(op.operands[0], point, known).splat(point.lanes)
                if point.count is not point.lanes:
                    term = where(point.mask, term, identity)
                term = term.fold(combine, total.lanes).to(wide)
                # A sum starts from 0 all the same, as that turns -0 into 0.
                total.set(term if self.steps == 1 and identity else combine(total, term))

        def joined(op: Operation) -> Val:
            combine = self.monoids[op].combine
            total, *others = (totals[op, lanes].get() for lanes in widths)
            for other in others:
                total = combine(total, other.fold(combine, total.lanes))
            return total.fold(combine, self.total_lanes)

        self._walk(number, row, segment, accumulate)
        return {op: joined(op) for op in ops}

    def _accumulator(self, op: Operation, lanes: int) -> Var:
        """Converting to a wider dtype is slow, so the terms of a step are first folded."""
        monoid = self.monoids[op]
        return Var(monoid.start(lanes if monoid.wide is monoid.narrow else self.total_lanes))

    def _write(self, row: _Row, segment: _Segment) -> None:
        self._walk(len(self.reduction.passes), row, segment, self.epilogue.finish)

    def _walk(self, number: int, row: _Row, segment: _Segment, body: _Body) -> None:
        """One pass over a segment. What long steps leave of a line gets short ones."""
        (start, stop), long, short = segment.span, self.lanes, self.short_lanes
        with loop(*(segment.lines if self.outer else (0, 1))) as line:
            first = row.point.moved(unravel(line, self.outer))

            def step(lanes: int, at: Val, count: Int) -> None:
                point = first.along(self.axis, at, lanes, count)
                self._step(number, row, point, line * self.pitch + at, body)

            if short < long:
                whole = val(stop) - val(stop) % long
                with loop(start, whole, long) as at:
                    step(long, at, long)
                start = whole
            vectors(self.size, short, partial(step, short), start, stop)

    def _step(self, number: int, row: _Row, point: Point, offset: Val, body: _Body) -> None:
        """It loads what earlier passes saved, and saves for later ones."""
        known, out = dict(row.known), self.epilogue.view
        places = {x: first + offset for x, first in row.saved.items()}
        for x in (x for x in self.saved if self.saved[x] < number):
            known[x] = places[x].load(point.lanes) if x in places else out.load(point)
        is_middle = 0 < number == len(self.reduction.passes) - 1
        if row.later and is_middle and point.count is self.lanes:
            self._prefetch(point, row.later)
        body(point, known)
        for x in (x for x in self.saved if self.saved[x] == number):
            if x in places:
                places[x].store(known[x].splat(point.lanes))
            else:
                out.store(point, known[x])

    def _prefetch(self, point: Point, later: Point) -> None:
        """A middle pass leaves memory idle, so it fetches what the passes after it will need."""
        *operands, out = self.epilogue.addressed
        next_block = [(x, point.moved(later.index)) for x in operands]
        for view, at in (*next_block, (out, point)):
            if view.strides[self.axis] == 1 and any(
                view.strides[axis] != 0 for axis in later.index
            ):
                view.pointer(at.index).prefetch(self.lanes)
