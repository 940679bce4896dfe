"""Remembering which sizes a loop changes, for when the loop around it is traced again.

Finding them takes a second trace of the body. If each trace of an outer loop had to find them anew,
the work would double with each level of nesting.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from opweld.ir import Symbol, TensorType, Value, current_builder


class VaryingAxes:
    """Those of one loop. Too many are never wrong: their sizes are only read at run time."""

    def __init__(self) -> None:
        self._axes: set[tuple[int, int]] = set()  # the index of a carried value, and its axis
        self._inner: dict[Hashable, VaryingAxes] = defaultdict(VaryingAxes)
        self._met = Counter[Hashable]()  # inner loops, in the current trace

    @staticmethod
    def of_next_loop(initial: Sequence[Value]) -> VaryingAxes:
        outer = _being_traced.get() or VaryingAxes()
        kind = (current_builder().location, *((x.dtype, x.rank) for x in initial))
        outer._met[kind] += 1
        return outer._inner[kind, outer._met[kind]]

    def loosened(self, initial: Sequence[Value]) -> tuple[list[TensorType], list[Symbol]]:
        """The types with a fresh symbol on each axis that is known to vary, and those symbols."""
        symbols = {place: Symbol.fresh() for place in sorted(self._axes)}
        types = [
            TensorType(x.dtype, tuple(symbols.get((i, a), n) for a, n in enumerate(x.shape)))
            for i, x in enumerate(initial)
        ]
        return types, list(symbols.values())

    @contextmanager
    def tracing(self, types: Sequence[TensorType], varying: Sequence[Symbol]) -> Iterator[None]:
        self._axes = {
            (i, axis)
            for i, type in enumerate(types)
            for axis, size in enumerate(type.shape)
            if size in varying
        }
        self._met.clear()
        token = _being_traced.set(self)
        try:
            yield
        finally:
            _being_traced.reset(token)


_being_traced: ContextVar[VaryingAxes | None] = ContextVar("loop", default=None)
