"""What became of each branch of a model's conditions, over several translations."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from opweld.dtypes import DType
from opweld.errors import Error
from opweld.ir import Location, Malformed, current_builder

T = TypeVar("T")
_DTypes = tuple[DType | None, ...]  # None stands for a result that has no value


class Branches:
    def __init__(self) -> None:
        self.built = defaultdict[tuple[Location, bool], set[_DTypes]](set)
        self.failed: dict[tuple[Location, bool], Error] = {}

    @contextmanager
    def watching(self) -> Iterator[Branches]:
        token = _watcher.set(self)
        try:
            yield self
        finally:
            _watcher.reset(token)

    def verify(self) -> None:
        """Each branch must have been built at least once, and with the dtypes of the other."""
        for (place, side), error in self.failed.items():
            if (place, side) not in self.built:
                raise Error(f"the {str(side).lower()} branch of {place} can never run: {error}")
        for place, _ in self.built:
            sides = (self.built.get((place, side), ()) for side in (True, False))
            pairs = list(itertools.product(*sides))
            if pairs and not any(itertools.starmap(_agree, pairs)):
                first, second = map(list, pairs[0])
                raise Malformed(f"the branches of {place} give {first} and {second}")


_watcher: ContextVar[Branches | None] = ContextVar("branches", default=None)


def _agree(first: _DTypes, second: _DTypes) -> bool:
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(a is b or None in (a, b) for a, b in pairs)


def watched(build: Callable[[], Sequence[T]], side: bool) -> Callable[[], Sequence[T]]:
    """A function that builds a branch of the current node, and tells `Branches` how that went."""
    if (watcher := _watcher.get()) is None:
        return build
    key = (current_builder().location, side)

    def build_and_tell() -> Sequence[T]:
        try:
            results = build()
        except Error as error:
            watcher.failed.setdefault(key, Error(str(error)))
            raise
        watcher.built[key].add(tuple(getattr(item, "dtype", None) for item in results))
        return results

    return build_and_tell
