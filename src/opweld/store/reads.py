"""Tracking which files are read. Code that opens a user's file calls `note` first."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

Listener = Callable[[Path], object]

_listeners = ContextVar[tuple[Listener, ...]]("listeners", default=())


def note(*paths: Path) -> None:
    for listener in _listeners.get():
        for path in paths:
            listener(path.absolute())


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    token = _listeners.set((*_listeners.get(), listener))
    try:
        yield
    finally:
        _listeners.reset(token)
