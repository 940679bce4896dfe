"""Exact products of bytes with an instruction that saturates: x86's, when it has no VNNI.

It sums two products in 16 bits, which overflow only if both weights are large. Preparation marks
the rows of a panel that hold such a pair, and the tile widens the bytes of only those rows.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial, reduce
from operator import or_

from opweld.dsl.control import each_bit, loop
from opweld.dsl.dots import SIGNED, UNSIGNED, ByteDot, add_short_products, as_shorts
from opweld.dsl.function import target
from opweld.dsl.memory import Ptr
from opweld.dsl.routine import PointerTo, Routine
from opweld.dsl.values import Val, lane_bits, minimum, val
from opweld.dsl.view import View
from opweld.dtypes import i32, i64, u8
from opweld.ir.sizes import estimate, product
from opweld.kernels.core.formats import Format
from opweld.kernels.core.group import Epilogue
from opweld.kernels.core.registry import Form, Takes, kernel
from opweld.kernels.core.task import share
from opweld.opset import packed

_AT_ONCE = 56  # marks, which 8 bytes hold wherever they start
_PANELS = Takes(Format.PANELS)


def _add_small_products(a: Val, b: Val, total: Val) -> Val:
    """The products of a pair that is not marked are no larger than those of this range."""
    half = packed.LARGEST_PAIR // 2
    return ByteDot(target().tiling.dots, UNSIGNED, (-half, half)).sum([(a, b)], total)


def _add_widened_products(parity: int, a: Val, b: Val, total: Val) -> Val:
    """Of the even bytes, or of the odd ones. Both at once would run out of registers."""
    x, y = as_shorts(a, UNSIGNED)[parity], as_shorts(b, SIGNED)[parity]
    return add_short_products(x.recut(i32), y.recut(i32), total)


def sorted_steps(
    panels: Sequence[Ptr], place: Val, depth: Val
) -> Iterator[tuple[Val, Callable[[Val, Val, Val], Val]]]:
    """Emits loops over `depth` rows. In each, yields the row and how to add its products.

    The marks start `place` bits after each panel. An exact sum may take its terms in any order, so
    there is a loop for each kind of row, and no branch that would be hard to predict.
    """
    with loop(0, depth, _AT_ONCE) as first:
        byte, bit = (place + first) // 8, (place + first) % 8
        words = ((panel.of(u8) + byte).load(8).recut(i64) for panel in panels)
        present = (1 << minimum(depth - first, _AT_ONCE)) - 1
        marked = reduce(or_, words) >> bit & present
        with each_bit(present ^ marked) as k:
            yield first + k, _add_small_products
        for parity in range(2):
            with each_bit(marked) as k:
                yield first + k, partial(_add_widened_products, parity)


@cache
def _marking_routine(width: int) -> Routine:
    def body(marked: Ptr, height: Val, panel: Ptr, depth: Val) -> None:
        lanes, marks = min(width & -width, 16), (marked + depth * width).of(u8)
        with loop(depth, height) as k:
            (marked + k * width).store(val(0, i32, width))
        with loop(depth) as k:
            row = panel + k * width
            (marked + k * width).store(row.load(width))
            pairs = (as_shorts((row + j).load(lanes), SIGNED) for j in range(0, width, lanes))
            large = reduce(or_, (abs(x + y) > packed.LARGEST_PAIR for x, y in pairs))
            marks[k // 8] |= ((lane_bits(large) != 0).to(i64) << k % 8).to(u8)

    return Routine(f"opweld_marks_{width}", [PointerTo(i32), i64] * 2, body=body)


@kernel(packed.with_marks, Form.WHOLE, dtypes=[i32], inputs=[_PANELS], output=_PANELS)
def with_marks(out: Epilogue, panels: View) -> None:
    (*outer, depth, width), height = panels.shape, out.shape[-2]
    mark = _marking_routine(estimate(width))
    with loop(*share(product(outer), cycles=product(out.shape))) as panel:
        source = panels.origin + panel * depth * width
        mark(out.view.origin + panel * height * width, height, source, depth)
