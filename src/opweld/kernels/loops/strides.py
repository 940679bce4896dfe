"""Specialising a kernel for the strides that a caller's tensors usually have."""

from collections.abc import Callable

from opweld.dsl.control import choose
from opweld.dsl.layout import Layout
from opweld.dsl.values import val
from opweld.dsl.view import View
from opweld.dtypes import boolean
from opweld.ir.sizes import Size, estimate, symbols_in

_LONGEST_GUESS = 8  # a longer innermost stride probably depends on a size


def with_usual_strides(
    body: Callable[..., None], *views: View, otherwise: Callable[[], None] | None = None
) -> None:
    """Emit `body` for the strides of dense inputs, whose axes merge, and again for any others.

    `otherwise` takes the place of that second version.
    """
    usual = [View(x.origin, _usual(x.layout)) for x in views]
    if all(a.layout == b.layout for a, b in zip(views, usual, strict=True)):
        body(*views)
        return
    is_usual = val(True, boolean)
    for actual, guessed in zip(views, usual, strict=True):
        for size, stride, guess in zip(actual.shape, actual.strides, guessed.strides, strict=True):
            if stride != guess:
                is_usual &= (val(stride) == guess) | (val(size) == 1)
    choose(is_usual, lambda: body(*usual), otherwise or (lambda: body(*views)))


def _usual(layout: Layout) -> Layout:
    """Each run-time stride becomes that of a tensor with no gaps, if its hint agrees."""
    strides = list(layout.strides)
    dense: Size | None = None
    for axis in (each for each in reversed(layout.order) if each in layout.moving_axes):
        hint = estimate(strides[axis])
        guess = min(max(hint, -_LONGEST_GUESS), _LONGEST_GUESS) if dense is None else dense
        guess = -guess if estimate(guess) == -hint else guess
        if any(each.signed for each in symbols_in(strides[axis])) and estimate(guess) == hint:
            strides[axis] = guess
        dense = strides[axis] * layout.shape[axis] * (-1 if hint < 0 else 1)
    return Layout(layout.shape, tuple(strides), layout.offset)
