"""Turning units into object code on other threads, while Python emits the next."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar

from opweld.dsl.routine import Unit
from opweld.runtime.system import forks
from opweld.runtime.system.threads import available_cores, quick_switching
from opweld.store.objects import ObjectCache

_MOST_THREADS = 4  # Python cannot emit fast enough for more


class CodeGenerator:
    """Its threads see only LLVM IR, so they need none of the compiler's context."""

    def __init__(self) -> None:
        self._cache, self._started = ObjectCache(), dict[Unit, Future[None]]()
        threads = min(max(available_cores() - 1, 1), _MOST_THREADS)  # Python needs a core too
        self._llvm = ThreadPoolExecutor(threads, "opweld compiler")

    def start(self, units: Iterable[Unit]) -> list[Unit]:
        emitted = []
        for unit in units:
            emitted.append(unit)
            if not unit.code and unit not in self._started:
                with suppress(RuntimeError):  # no thread starts once it is closed, or Python ends
                    self._started[unit] = self._llvm.submit(self._compile, unit)
        return emitted

    def code(self, units: Sequence[Unit]) -> list[bytes]:
        """Rather than wait, this thread takes those that no other has begun."""
        futures = [(unit, self._started[unit]) for unit in units if unit in self._started]
        for unit, future in reversed(futures):
            if not unit.code and future.cancel():
                self._compile(unit)
        for _, future in futures:
            if not future.cancelled():
                future.result()
        return [unit.compile() for unit in units]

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
    with forks.COMPILING, quick_switching(), closing(CodeGenerator()) as generator:
        token = _current.set(generator)
        try:
            yield generator
        finally:
            _current.reset(token)
