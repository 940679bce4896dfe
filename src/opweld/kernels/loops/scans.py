"""Kernels that carry a value along an axis."""

from opweld.dsl.control import loop
from opweld.dsl.function import target
from opweld.dsl.values import Val, Var, val
from opweld.dsl.view import Point, View
from opweld.dtypes import NUMBERS, f64
from opweld.ir.sizes import estimate
from opweld.kernels.core.group import Epilogue
from opweld.kernels.core.registry import Form, kernel
from opweld.kernels.core.task import scratch
from opweld.kernels.loops.elementwise import ELEMENTS
from opweld.kernels.loops.lines import WIDEST_STRIP, Strip, each_strip, is_innermost, lines_of
from opweld.kernels.loops.nest import lanes_for, sweep
from opweld.opset import ordering
from opweld.opset.indexing import COMBINERS
from opweld.opset.reductions import highest, lowest

_IN_REGISTERS = 8  # vectors of totals


@kernel(ordering.cumulative, Form.WHOLE, dtypes=NUMBERS)
def cumulative(out: Epilogue, x: View, *, axis: int, combine: str) -> None:
    wide, step = f64 if x.dtype.is_float else x.dtype, ELEMENTS[COMBINERS[combine]].emit
    identity = {"add": -0.0, "mul": 1, "max": lowest(wide), "min": highest(wide)}[combine]

    def advance(point: Point, total: Val) -> Val:
        total = step(total, x.load(point).to(wide))
        out.view.store(point, total.to(x.dtype.computed))
        return total

    def along_line(start: Point) -> None:
        total = Var(val(identity, wide, start.lanes))
        with loop(size) as i:
            total.set(advance(start.moved({axis: i}), total.get()))

    def along_strip(strip: Strip) -> None:
        totals, across = scratch(wide, WIDEST_STRIP), strip.across.axis

        def carry(point: Point) -> None:
            own = totals + (point[across] - strip.start)
            own.store(advance(point, own.load(strip.lanes)))

        with loop(0, strip.stop - strip.start, strip.lanes) as at:
            (totals + at).store(val(identity, wide, strip.lanes))
        with loop(size) as i:
            strip.each_vector({axis: i}, carry)

    size, runs = x.shape[axis], lines_of(axis, x, out.view)
    most = _IN_REGISTERS * target().tiling.lanes(wide)
    if is_innermost(axis, x):
        sweep(runs, 1, size * 4, along_line)
    elif (width := estimate(runs[-1].size)) <= most:
        sweep(runs, lanes_for(width, most), size * (width // 8 + 4), along_line, piece=1)
    else:
        each_strip(runs, x.dtype, size, along_strip)
