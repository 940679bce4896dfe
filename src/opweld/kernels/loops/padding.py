"""Padding: a copy into the middle, and then the borders, one axis after another."""

from contextlib import nullcontext

from opweld import opset
from opweld.dsl.control import loop, when
from opweld.dsl.layout import Layout
from opweld.dsl.values import Val, maximum, where
from opweld.dsl.view import View
from opweld.ir import Shape, Size
from opweld.ir.sizes import at_most, greatest, least
from opweld.kernels.core.group import Epilogue
from opweld.kernels.core.registry import Form, kernel
from opweld.kernels.core.task import phase
from opweld.kernels.loops.copying import copy_view
from opweld.opset.views import with_size


@kernel(opset.pad, Form.WHOLE)
def pad(out: Epilogue, x: View, fill: View, *, before: Shape, after: Shape, mode: str) -> None:
    middle = out.view.part(out.view.layout.block(before, x.shape))
    in_turn = nullcontext if mode == "constant" else phase
    # The kernel that computed `x` may have written it in the middle already.
    with in_turn(), when(x.origin.address != middle.origin.address):
        copy_view(x, middle)
    for axis, (low, size, high) in enumerate(zip(before, x.shape, after, strict=True)):
        if (low, high) != (0, 0):
            with in_turn():
                _borders(out.view, fill, axis, low, size, high, mode)


def _borders(
    out: View, fill: View, axis: int, low: Size, size: Size, high: Size, mode: str
) -> None:
    """They span all of the other axes. The corners are right once each axis has had its turn."""

    def slab(start: Size, count: Size, step: int = 1) -> View:
        return out.part(out.layout.narrowed(axis, start, count, step))

    def layer(position: Val) -> View:
        return View(
            out.pointer({axis: position}), Layout(with_size(out.shape, axis, 1), out.strides)
        )

    end = low + size
    for width, is_low in ((low, True), (high, False)):
        if width == 0:
            continue
        reach = {"reflect": greatest(size - 1, 0), "wrap": size}.get(mode, width)
        near = least(width, reach)
        sources = {
            "edge": (low if is_low else end - 1, near, 0),
            "reflect": (low + near if is_low else end - 2, near, -1),
            "wrap": (end - near if is_low else low, near, 1),
        }
        border = slab(low - near if is_low else end, near)
        copy_view(slab(*sources[mode]) if mode in sources else fill.broadcast(border.shape), border)
        if not at_most(width, reach):  # a border that is wider than the middle goes round again
            with loop(near, width) as distance:
                position = -1 - distance if is_low else distance + size
                copy_view(layer(_folded(position, size, mode) + low), layer(position + low))


def _folded(position: Val, size: Size, mode: str) -> Val:
    """Map an index outside [0, size) to the one that "wrap" or "reflect" repeats."""
    period = maximum(size if mode == "wrap" else 2 * size - 2, 1)
    place = where(position < 0, period - 1 - ~position % period, position % period)
    return where(place < size, place, period - place)
