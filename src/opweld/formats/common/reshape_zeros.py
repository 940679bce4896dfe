"""The 0 that, in a reshape of ONNX or Paddle, copies the input's size.

Any size that is computed may turn out to be 0. Spelling that out would hide that the size equals
others, which rules and fusion rely on. So where a reshape only regroups its input's own sizes, the
first program assumes that they are not 0, and a call in which one is takes another variant.
"""

from collections.abc import Sequence

from opweld.formats.common.specialiser import specialiser
from opweld.ir import Module, Size, Value
from opweld.ir.sizes import at_most, greatest, least, product, symbols_in, terms
from opweld.opset import assert_, reshape
from opweld.runtime.specialisation import ZERO_IN_SHAPE


def copied_for_zeros(x: Value, given: Sequence[Size], *, unless_empty: bool = False) -> list[Size]:
    """What a 0 would stand for at each place. With `unless_empty`, an empty input gives nothing."""
    count, copied = product(x.shape), list[Size]()
    for size, old in zip(given, x.shape, strict=False):
        # A constant 0 is how Paddle models name an axis, so it copies even from an empty batch.
        if unless_empty and (not isinstance(size, int) or count == 0):
            old = 0 if _vanishes_with(count, size) else old * least(count, 1)
        copied.append(0 if _never_copies(size, old, x) else old)
    return copied


def assumes_sizes(module: Module) -> bool:
    checks = (op for op in module.body if op.definition is assert_)
    return any(op.attributes["otherwise"] == ZERO_IN_SHAPE for op in checks)


def hides_nothing(exact: Module, assuming: Module) -> bool:
    """Whether, with its zeros spelt out, a model leaves the run no more sizes to compare."""

    def checks(module: Module) -> int:
        ops = (op for op in module.walk() if op.definition not in (assert_, reshape))
        return sum(len(op.requirements) for op in ops)

    return checks(exact) <= checks(assuming)


def _never_copies(size: Size, old: Size, x: Value) -> bool:
    if isinstance(size, int) or not at_most(0, size):
        return False
    if at_most(1, size) or _vanishes_with(old, size):
        return True
    if not set(symbols_in(size)) <= set(symbols_in(x.shape)):
        return False
    is_plain = set(symbols_in(old)) <= set(specialiser().input_sizes)
    return specialiser().assumes_no_zero(greatest(size - 1, -old) if is_plain else size - 1)


def _vanishes_with(other: Size, size: Size) -> bool:
    """Whether `other` is sure to be 0 whenever `size` is."""
    if other == 0 or at_most(other, size):
        return True
    (factors, _), *more = terms(size)
    is_product = bool(factors) and not more
    return is_product and all(set(factors) <= set(each) for each, _ in terms(other))
