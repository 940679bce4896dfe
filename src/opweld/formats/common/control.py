"""A model's `if`: both branches in one region, or else a variant for each."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from opweld import opset
from opweld.errors import Error
from opweld.formats.common.branch_coverage import watched
from opweld.formats.common.specialiser import Undecided, decided, specialiser
from opweld.ir import Value

T = TypeVar("T")
Build = Callable[[], Sequence[T]]
Region = Callable[[Value, Build[T], Build[T]], Sequence[T]]


def branch_or_variant(
    condition: Value,
    if_true: Build[T],
    if_false: Build[T],
    both: Region[T],
    *,
    by_trip: Region[T] | None = None,
    fatal: tuple[type[Error], ...] = (),
) -> Sequence[T]:
    """Branches that differ in rank, or of which one does not suit these shapes, become variants.

    Args:
        both: builds the region.
        by_trip: does so for a condition that changes within a loop, which no variant can settle.
        fatal: the errors that a variant must not hide.
    """
    if_true, if_false = watched(if_true, True), watched(if_false, False)
    if opset.known_scalar(condition) is None:
        if specialiser().varies(condition):
            return (by_trip or both)(condition, if_true, if_false)
        try:
            with specialiser().in_branches():
                return both(condition, if_true, if_false)
        except fatal:
            raise
        except (Undecided, Error):
            pass
    return if_true() if decided(condition, "the condition") else if_false()
