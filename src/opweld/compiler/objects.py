"""Turning units into object code on other threads, while Python emits the next."""

import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

from opweld.dsl.routine import Unit
from opweld.runtime.system import forks
from opweld.runtime.system.threads import available_cores
from opweld.store.objects import ObjectCache

_MOST_THREADS = 4  # Python cannot emit fast enough for more
_SWITCH_INTERVAL = 2**-13  # seconds


@contextmanager
def compiling_ahead() -> Iterator[Callable[[Iterable[Unit]], list[Unit]]]:
    """A function that starts compiling units. The block ends when all of them are done."""
    cache, started = ObjectCache(), set[Unit]()
    llvm = ThreadPoolExecutor(min(available_cores(), _MOST_THREADS), "opweld compiler")

    def compile_(unit: Unit) -> None:
        if unit.optimise and not unit.code:  # the others belong to one model, and are quick
            unit.code = cache.get_or_compile(unit.source, unit.target, unit.compile)
        else:
            unit.compile()

    def ahead(units: Iterable[Unit]) -> list[Unit]:
        emitted = []
        for unit in units:
            emitted.append(unit)
            if not unit.code and unit not in started:
                started.add(unit)
                with suppress(RuntimeError):  # no thread starts once the interpreter is ending
                    llvm.submit(compile_, unit)
        return emitted

    with forks.COMPILING, closing(cache), _quick_switching():
        try:
            yield ahead
            llvm.shutdown()
        finally:
            llvm.shutdown(cancel_futures=True)


@contextmanager
def _quick_switching() -> Iterator[None]:
    """LLVM's threads wait for the GIL between calls, by default for longer than the calls take."""
    usual = sys.getswitchinterval()
    try:
        sys.setswitchinterval(min(usual, _SWITCH_INTERVAL))
        yield
    finally:
        sys.setswitchinterval(usual)
