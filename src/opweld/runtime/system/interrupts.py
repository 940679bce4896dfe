"""Ctrl-C during a run. Python's signal handlers run only when the main thread is in Python.

So a long loop in native code polls the frame's `INTERRUPT` function to see whether to stop.
"""

import array
import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from opweld.runtime.abi import Word

_POLL = ctypes.CFUNCTYPE(ctypes.c_int32)


def _address(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


class _Listener:
    def __init__(self) -> None:
        self.caught: list[BaseException] = []
        results = _poll_results(self.caught)
        next(results)
        self._function = _POLL(results.__next__)
        self.address = _address(self._function)


def _poll_results(caught: list[BaseException]) -> Iterator[int]:
    """A generator, so that it is already inside `try` when a pending signal handler runs."""
    try:
        while True:
            yield 0
    except GeneratorExit:
        return
    except BaseException as error:
        caught.append(error)
    while True:
        yield 1


_idle: list[_Listener] = []  # there is more than one only if a handler or a callback runs a model
_yes = _POLL(lambda: 1)


def interruptible(run: Callable[..., int], frame: "array.array[int]", *arguments: int) -> int:
    """Call `run`. If a signal handler raises meanwhile, stop the run and raise that exception."""
    if not _on_main_thread():
        return run(*arguments)
    listener = _idle.pop() if _idle else _Listener()
    try:
        frame[Word.INTERRUPT] = listener.address
        status = run(*arguments)
    finally:
        frame[Word.INTERRUPT] = 0
    if listener.caught:
        raise listener.caught.pop()
    _idle.append(listener)
    return status


@contextmanager
def deferred() -> Iterator[None]:
    """Defer Ctrl-C until the block ends. An interrupted import leaves its package broken."""
    import signal  # which a warm start does without

    if not (_on_main_thread() and callable(usual := signal.getsignal(signal.SIGINT))):
        yield
        return
    pending = []
    try:
        signal.signal(signal.SIGINT, lambda *arguments: pending.append(arguments))
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
        if pending:
            usual(*pending[0])


def _on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def stop(frame: "array.array[int]") -> None:
    """Interrupt the loops of a run on another thread, whether or not it has started."""
    frame[Word.INTERRUPT] = _address(_yes)
