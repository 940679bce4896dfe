"""Kernels that carry a value along an axis."""

from opweld.dsl.control import loop
from opweld.dsl.function import target
from opweld.dsl.values import Var, val, where
from opweld.dsl.view import Point, View
from opweld.dtypes import NUMBERS, f64
from opweld.kernels.core.group import Epilogue
from opweld.kernels.core.registry import Form, kernel
from opweld.kernels.loops.elementwise import ELEMENTS
from opweld.kernels.loops.lines import each_line
from opweld.opset import ordering
from opweld.opset.indexing import COMBINERS


@kernel(ordering.cumulative, Form.WHOLE, dtypes=NUMBERS)
def cumulative(out: Epilogue, x: View, *, axis: int, combine: str) -> None:
    wide, step = f64 if x.dtype.is_float else x.dtype, ELEMENTS[COMBINERS[combine]].emit

    def line(start: Point) -> None:
        total = Var(val(0, wide, start.lanes))
        with loop(x.shape[axis]) as i:
            point = start.moved({axis: i})
            term = x.load(point).to(wide)
            total.set(where(i == 0, term, step(total.get(), term)))
            out.view.store(point, total.to(x.dtype.computed))

    each_line(x, axis, target().tiling.lanes(x.dtype), 4, line)
