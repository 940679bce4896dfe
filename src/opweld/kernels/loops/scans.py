"""Kernels that carry a value along an axis."""

from opweld.dsl.control import loop
from opweld.dsl.function import target
from opweld.dsl.values import Var, val
from opweld.dsl.view import Point, View
from opweld.dtypes import NUMBERS, f64
from opweld.kernels.core.group import Epilogue
from opweld.kernels.core.registry import Form, kernel
from opweld.kernels.loops.elementwise import ELEMENTS
from opweld.kernels.loops.lines import is_innermost, lines_of
from opweld.kernels.loops.nest import sweep
from opweld.opset import ordering
from opweld.opset.indexing import COMBINERS
from opweld.opset.reductions import highest, lowest


@kernel(ordering.cumulative, Form.WHOLE, dtypes=NUMBERS)
def cumulative(out: Epilogue, x: View, *, axis: int, combine: str) -> None:
    wide, step = f64 if x.dtype.is_float else x.dtype, ELEMENTS[COMBINERS[combine]].emit
    identity = {"add": -0.0, "mul": 1, "max": lowest(wide), "min": highest(wide)}[combine]

    def line(start: Point) -> None:
        total = Var(val(identity, wide, start.lanes))
        with loop(x.shape[axis]) as i:
            point = start.moved({axis: i})
            total.set(step(total.get(), x.load(point).to(wide)))
            out.view.store(point, total.to(x.dtype.computed))

    lanes = 1 if is_innermost(axis, x) else 2 * target().tiling.lanes(x.dtype)
    sweep(lines_of(axis, x, out.view), lanes, x.shape[axis] * 4, line, piece=1)
