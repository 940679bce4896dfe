"""Remembering what tracing a loop found out, for when the loop around it is traced again.

A body is traced until the types of its values settle. If each trace of an outer loop had to settle
the inner ones anew, the work would double with each level of nesting.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from opweld.ir import current_builder


class Notes:
    """Those on one loop. They are only a first guess, which tracing must still confirm."""

    def __init__(self) -> None:
        self.found: list[Any] = []
        self._inner: dict[Hashable, Notes] = defaultdict(Notes)
        self._met = Counter[Hashable]()  # inner loops, in the current trace

    @staticmethod
    def of_next_loop(*description: Hashable) -> Notes:
        """A loop is known by its node, by this description, and by its turn among those alike."""
        outer, key = _being_traced.get() or Notes(), (current_builder().location, description)
        outer._met[key] += 1
        return outer._inner[key, outer._met[key]]

    @contextmanager
    def tracing(self) -> Iterator[None]:
        self._met.clear()
        token = _being_traced.set(self)
        try:
            yield
        finally:
            _being_traced.reset(token)


_being_traced: ContextVar[Notes | None] = ContextVar("loop", default=None)
