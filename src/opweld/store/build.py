"""Which compiler and target stored code was built for, and so whether it may run here."""

from __future__ import annotations

import hashlib
import os
import sys
from collections.abc import Iterator
from functools import cache
from io import FileIO
from pathlib import Path
from typing import NamedTuple

from opweld.backend.target import Target, host, llvm_version
from opweld.store.hashing import digest

_SYSTEMS = ("apple", "linux", "windows")


@cache
def compiler_identity() -> str:
    """It changes with any of opweld's source files, and with LLVM."""
    package, sources = sys.modules["opweld"], hashlib.sha256()
    for source in _sources(package.__path__[0]):
        sources.update(source)
    # A frozen application has no sources.
    return digest(package.__version__, llvm_version(), sources.digest())


def _sources(folder: str) -> Iterator[bytes]:
    """Every start reads these, which takes three times as long with pathlib."""
    entries = os.scandir(folder) if Path(folder).is_dir() else ()
    for entry in sorted(entries, key=lambda entry: entry.name):
        if entry.name.endswith(".py"):
            with FileIO(entry.path) as file:
                yield file.readall()
        elif entry.is_dir() and entry.name != "__pycache__":
            yield from _sources(entry.path)


@cache
def code_generator_identity() -> str:
    """It changes with LLVM, and with how opweld sets it up."""
    package = sys.modules["opweld"]
    sources = map(Path.read_bytes, Path(package.__path__[0]).glob("backend/codegen.py"))
    return digest(package.__version__, llvm_version(), *sources)


class Build(NamedTuple):
    compiler: str
    triple: str
    features: tuple[str, ...]

    @staticmethod
    def of(target: Target) -> Build:
        return Build(compiler_identity(), target.triple, tuple(sorted(target.needs)))

    def mismatch(self) -> str:
        """Why its code cannot run in this process, if it cannot."""
        if self.compiler != compiler_identity():
            return "was built by another version of opweld or LLVM"
        if _platform(self.triple) != _platform(host().triple):
            return f"is for {self.triple}"
        lacking = sorted({*self.features} - host().needs)
        return f"needs {', '.join(lacking[:4])}" if lacking else ""


def _platform(triple: str) -> tuple[str, ...]:
    cpu, *rest = triple.replace("arm64", "aarch64").split("-")
    return cpu, *(part for part in rest if part in _SYSTEMS)
