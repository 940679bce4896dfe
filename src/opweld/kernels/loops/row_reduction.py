"""Loop nests for groups with reductions."""

from opweld.dsl.control import loop, vectors
from opweld.dsl.values import Int, Val, Var, val, where
from opweld.dsl.view import Point, unravel
from opweld.dtypes import f32, f64
from opweld.ir import Operation, Value
from opweld.ir.sizes import at_most, ceil_div
from opweld.kernels.core.group import Epilogue
from opweld.kernels.core.registry import Form, form_of, kernel_of
from opweld.kernels.loops.nest import Body, count_of, runs_of, sweep
from opweld.opset import reduce_sum
from opweld.opset.reductions import MONOIDS

_LONGEST_FLOAT32_SUM = 256  # terms per lane; longer sums accumulate in float64


class RowReduction:
    """A group with reductions. A row is all the points that reduce to one value. It gets a pass for
    each reduction, and one more if the result has the full shape.

    Vectors run along the axis that is innermost in memory: within a row, or across rows.
    """

    def __init__(self, epilogue: Epilogue, lanes: int) -> None:
        self.epilogue, self.lanes = epilogue, lanes
        self.axes = epilogue.group.having(Form.REDUCTION)[0].attributes["axes"]
        fullest = max(epilogue.layouts, key=lambda layout: len(layout.moving_axes))
        order = [axis for axis in fullest.order if epilogue.shape[axis] != 1]
        self.within = bool(order) and order[-1] in self.axes
        self.kept = runs_of(epilogue, [axis for axis in order if axis not in self.axes])
        self.reduced = runs_of(epilogue, [axis for axis in order if axis in self.axes])
        self.steps = ceil_div(count_of(self.reduced), lanes if self.within else 1)

    def emit(self) -> None:
        cost = self.steps * (2 * self.epilogue.cost) + 20
        sweep(self.kept, 1 if self.within else self.lanes, cost, self._row, piece=1)

    def varies(self, value: Value) -> bool:
        missing = len(self.epilogue.shape) - value.rank
        return any(axis >= missing and value.shape[axis - missing] != 1 for axis in self.axes)

    def _row(self, row: Point) -> None:
        epilogue = self.epilogue
        known: dict[Value, Val] = {}
        for op in epilogue.group.ops:
            if form_of(op) is Form.REDUCTION:
                known[op.result] = self._reduce(op, row, known)
            elif not self.varies(op.result):
                epilogue.at(op.result, row, known)
        if self.varies(epilogue.group.result):
            self._each(row, lambda point: epilogue.finish(point, known))
        else:
            epilogue.finish(row, known)

    def _each(self, row: Point, body: Body) -> None:
        if not self.within:
            with loop(count_of(self.reduced)) as position:
                body(row.moved(unravel(position, self.reduced)))
            return
        *outer, (axis, size) = self.reduced
        with loop(count_of(outer)) as position:
            line = row.moved(unravel(position, outer))

            def visit(at: Val, count: Int) -> None:
                body(line.along(axis, at, self.lanes, count))

            vectors(size, self.lanes, visit)

    def _reduce(self, op: Operation, row: Point, known: dict[Value, Val]) -> Val:
        dtype = wide = op.result.dtype.computed
        if op.definition is reduce_sum and dtype is f32:
            wide = f32 if at_most(self.steps, _LONGEST_FLOAT32_SUM) else f64
        combine, identity = kernel_of(op).emit, MONOIDS[op.definition][1](dtype)
        total = Var(val(identity, wide, self.lanes if self.within else row.lanes))

        def accumulate(point: Point) -> None:
            term = self.epilogue.at(op.operands[0], point, dict(known))
            if self.within and point.count is not self.lanes:
                term = where(point.mask, term, identity)
            total.set(combine(total, term.to(wide)))

        self._each(row, accumulate)
        return (total.get().fold(combine) if self.within else total.get()).to(dtype)
