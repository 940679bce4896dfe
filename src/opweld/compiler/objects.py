"""Turning units into object code on other threads, while Python emits the next."""

import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar

from opweld.dsl.routine import Unit
from opweld.runtime.system import forks
from opweld.runtime.system.threads import available_cores
from opweld.store.objects import ObjectCache

_MOST_THREADS = 4  # Python cannot emit fast enough for more
_SWITCH_INTERVAL = 2**-13  # seconds


class CodeGenerator:
    """Its threads see only LLVM IR, so they need none of the compiler's context."""

    def __init__(self) -> None:
        self._cache, self._started = ObjectCache(), dict[Unit, Future[None]]()
        self._llvm = ThreadPoolExecutor(min(available_cores(), _MOST_THREADS), "opweld compiler")

    def start(self, units: Iterable[Unit]) -> list[Unit]:
        emitted = []
        for unit in units:
            emitted.append(unit)
            if not unit.code and unit not in self._started:
                with suppress(RuntimeError):  # no thread starts once it is closed, or Python ends
                    self._started[unit] = self._llvm.submit(self._compile, unit)
        return emitted

    def code(self, unit: Unit) -> bytes:
        if (started := self._started.get(unit)) and not started.cancelled():
            started.result()
        return unit.compile()

    def close(self) -> None:
        self._llvm.shutdown(cancel_futures=True)
        self._cache.close()

    def _compile(self, unit: Unit) -> None:
        if unit.optimise:
            unit.code = self._cache.get_or_compile(unit.source, unit.target, unit.compile)
        else:  # it is quick, and most such units belong to one model
            unit.compile()


_current = ContextVar[CodeGenerator | None]("code generator", default=None)


@contextmanager
def generating_code() -> Iterator[CodeGenerator]:
    """An inner block shares the threads of an outer one."""
    if outer := _current.get():
        yield outer
        return
    with forks.COMPILING, _quick_switching(), closing(CodeGenerator()) as generator:
        token = _current.set(generator)
        try:
            yield generator
        finally:
            _current.reset(token)


@contextmanager
def _quick_switching() -> Iterator[None]:
    """LLVM's threads wait for the GIL between calls, by default for longer than the calls take."""
    usual = sys.getswitchinterval()
    try:
        sys.setswitchinterval(min(usual, _SWITCH_INTERVAL))
        yield
    finally:
        sys.setswitchinterval(usual)
