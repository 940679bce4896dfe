"""Products of narrow numbers. The tile reads the 32-bit words that hold several of them."""

from functools import cache, reduce

from opweld.dsl.control import loop
from opweld.dsl.dots import ByteDot, add_short_products
from opweld.dsl.function import target
from opweld.dsl.layout import Layout
from opweld.dsl.memory import Ptr
from opweld.dsl.routine import PointerTo, Routine
from opweld.dsl.values import Val, lane_bits, val
from opweld.dsl.view import View
from opweld.dtypes import i8, i16, i32, i64, u8
from opweld.ir.sizes import product
from opweld.kernels.core.formats import Format
from opweld.kernels.core.group import Epilogue
from opweld.kernels.core.registry import Form, Takes, kernel
from opweld.kernels.core.task import share
from opweld.opset import packed
from opweld.opset.views import with_size


def add_unsigned_products(a: Val, b: Val, total: Val) -> Val:
    return ByteDot(target().tiling.dots, (0, 255), (-128, 127)).sum([(a, b)], total)


def add_signed_products(a: Val, b: Val, total: Val) -> Val:
    return ByteDot(target().tiling.dots, (-128, 127), (-128, 127)).sum([(a, b)], total)


# By the dtype of the left operand.
ADD_DOT = {i16: add_short_products, u8: add_unsigned_products, i8: add_signed_products}


def as_words(x: View, format: Format) -> View:
    """View dense 8- or 16-bit integers as the i32s that hold them."""
    order = format.order(x.rank)
    shape = with_size(x.shape, order[-1], x.shape[order[-1]] // packed.per_word(x.dtype))
    return View(x.origin.of(i32), Layout.dense(shape, order))


@cache
def _marking_routine(width: int) -> Routine:
    def body(marked: Ptr, rows: Val, panel: Ptr, depth: Val) -> None:
        lanes, marks = min(width & -width, 16), (marked + depth * width).of(u8)
        with loop(depth, rows) as k:
            (marked + k * width).store(val(0, i32, width))
        with loop(depth) as k:
            (marked + k * width).store((panel + k * width).load(width))
            pairs = [(panel + k * width + j).load(lanes).recut(i16) for j in range(0, width, lanes)]
            large = (abs((x << 8 >> 8) + (x >> 8)) > packed.LARGEST_PAIR for x in pairs)
            marks[k // 8] |= ((lane_bits(reduce(Val.__or__, large)) != 0).to(i64) << k % 8).to(u8)

    return Routine(f"opweld_marks_{width}", [PointerTo(i32), i64] * 2, body=body)


_PANELS = Takes(Format.PANELS)


@kernel(packed.with_marks, Form.WHOLE, dtypes=[i32], inputs=[_PANELS], output=_PANELS)
def with_marks(out: Epilogue, panels: View) -> None:
    (*outer, depth, width), rows = panels.shape, out.shape[-2]
    with loop(*share(product(outer), cycles=product(out.shape))) as panel:
        marked, source = (
            out.view.origin + panel * rows * width,
            panels.origin + panel * depth * width,
        )
        _marking_routine(width)(marked, rows, source, depth)
