"""Object code that all models share, so that a routine is compiled once for a machine.

An entry is named by all that LLVM is given: the IR itself, the CPU and the passes. So it cannot be
stale, whatever emitted it.
"""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from opweld.backend.target import Target
from opweld.store import build, cache_folder
from opweld.store.hashing import digest

_CHECK_BYTES = hashlib.sha256().digest_size


class ObjectCache:
    """The cache, for the length of one compile. Threads may share it."""

    def __init__(self) -> None:
        self._folder = cache_folder.location() if cache_folder.limit() else cache_folder.NOWHERE
        self._written = list[int]()

    def get_or_compile(self, source: str, target: Target, compile_: Callable[[], bytes]) -> bytes:
        key = digest(build.code_generator_identity(), target.triple, target.cpu, target.features)
        path = self._folder / f"{hashlib.sha256((key + source).encode()).hexdigest()}.object"
        with suppress(OSError):
            data = path.read_bytes()
            if data[:_CHECK_BYTES] == _check(path, code := data[_CHECK_BYTES:]):
                cache_folder.mark_used(path)
                return code
        code = compile_()
        # Written in place, which is quick: a reader that finds half of it fails the check.
        with suppress(OSError), open(path, "wb", buffering=0, opener=_private) as file:
            self._written.append(len(code))
            file.write(_check(path, code) + code)
        return code

    def close(self) -> None:
        if self._written:
            cache_folder.trim_after_write(sum(self._written), files_added=len(self._written))


def _check(path: Path, code: bytes) -> bytes:
    """It covers the name, so that one entry cannot pass for another."""
    return hashlib.sha256(path.name.encode() + code).digest()


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
