"""What a type rule demands of its operands.

A demand that the sizes already decide passes or fails at once. Any other stays on the operation,
and the compiled program checks it before the operation runs.
"""

import math
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

from opweld.errors import Error
from opweld.ir.sizes import Shape, Size, at_most, bounds, broadcast, greatest, least
from opweld.limits import MOST_AXES, MOST_ELEMENTS, MOST_IF_EMPTY

T = TypeVar("T")


class Invalid(Error):
    """An operation breaks its definition's rules."""

    operation: object = None  # the one at fault, where the verifier found it


class Malformed(Invalid):
    """The model's types contradict each other, which no choice of sizes or branches can mend."""


@dataclass(frozen=True)
class Requirement:
    """Holds when `margin >= 0`. `message` has one `{}` for each of `sizes`."""

    margin: Size
    message: str
    sizes: Shape


_collected: ContextVar[list[Requirement]] = ContextVar("requirements")


def collecting(rule: Callable[[], T]) -> tuple[T, tuple[Requirement, ...]]:
    """What a type rule returns, and what it required."""
    token = _collected.set(found := list[Requirement]())
    try:
        return rule(), tuple(dict.fromkeys(found))
    finally:
        _collected.reset(token)


def check(holds: object, message: str) -> None:
    if not holds:
        raise Invalid(message)


def check_extent(shape: Shape, most_axes: int, most_elements: int) -> None:
    if len(shape) > most_axes:
        raise Invalid(f"a tensor of rank {len(shape)} is over the limit of {most_axes} axes")
    if math.prod([size for size in shape if isinstance(size, int) and size > 1]) > most_elements:
        limit = f"2^{most_elements.bit_length() - 1}"
        raise Invalid(f"the shape {list(shape)} has too many elements: the limit is {limit}")


def check_limits(shape: Shape) -> None:
    """Check the shape of a tensor that a file describes against the limits."""
    check_extent(shape, MOST_AXES, MOST_IF_EMPTY if 0 in shape else MOST_ELEMENTS)


def require(margin: Size, message: str, *sizes: Size) -> None:
    if bounds(margin)[1] < 0:
        raise Invalid(message.format(*sizes))
    require_when_reached(margin, message, *sizes)


def require_when_reached(margin: Size, message: str, *sizes: Size) -> None:
    """Like `require`, but even a sure failure is left to the run, which may never reach it."""
    if bounds(margin)[0] < 0:
        _collected.get().append(Requirement(margin, message, sizes))


def require_equal(a: Size, b: Size, message: str) -> None:
    require(least(a - b, b - a), message, a, b)


def require_at_most(a: Size, b: Size, message: str) -> None:
    if not at_most(a, b):
        require(b - a, message, a, b)


def require_broadcast(size: Size, target: Size) -> None:
    margin = greatest(least(size - 1, 1 - size), least(size - target, target - size))
    require(margin, "sizes {} and {} do not broadcast", size, target)


def broadcast_shapes(*shapes: Shape) -> Shape:
    """NumPy's broadcasting. Sizes that are not known to be equal are checked at run time."""
    longest = max(shapes, key=len)
    if all(shape == longest[len(longest) - len(shape) :] for shape in shapes):
        return longest
    result: list[Size] = []
    for axis in range(-max(map(len, shapes)), 0):
        sizes = dict.fromkeys(shape[axis] for shape in shapes if len(shape) >= -axis)
        result.append(broadcast(*sizes) if len(sizes) > 1 else next(iter(sizes)))
        for size in sizes:
            if size not in (1, result[-1]):
                require_broadcast(size, result[-1])
    return tuple(result)
