"""A model's files as they were when it was loaded, for its later variants and its pickles."""

import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from opweld.errors import Error


class FileChanged(Error):
    """What a variant would be compiled from is no longer the model that was loaded."""


def stamp(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


class PinnedFiles:
    """Make it before the model is first read, so that a change in the meantime is noticed too."""

    def __init__(self, path: Path) -> None:
        self._path, self._first_stamp, self._made = path, stamp(path), time.time_ns()
        self._stamps: dict[str, tuple[int, ...] | None] = {}
        self._copies: dict[str, bytes] = {}

    def keep(self, others: Iterable[str], most_bytes: int) -> None:
        """Watch the model and these files beside it, and copy them all if they are this small."""
        if not self._stamps:
            self._stamps = {self._path.name: self._first_stamp}
            for name, found in self._stamps_of(others).items():
                # One that changed during the load may not be what was read. No file has stamp (0,).
                is_newer = found and self._made < found[2] <= time.time_ns()
                self._stamps.setdefault(name, (0,) if is_newer else found)
        if not self._copies and sum(s[0] for s in self._stamps.values() if s) <= most_bytes:
            with suppress(FileChanged):
                self._copies = self._contents("")

    def _stamps_of(self, names: Iterable[str]) -> dict[str, tuple[int, ...] | None]:
        return {name: stamp(self._path.parent / name) for name in names}

    def _contents(self, need: str) -> dict[str, bytes]:
        try:
            contents = {name: (self._path.parent / name).read_bytes() for name in self._stamps}
        except OSError as error:
            self._check(need)
            raise FileChanged(f"{need}: cannot read {error.filename}: {error.strerror}") from None
        self._check(need)
        return contents

    def _changed(self) -> list[Path]:
        now = self._stamps_of(self._stamps)
        return [self._path.parent / name for name in now if now[name] != self._stamps[name]]

    def _check(self, need: str = "these inputs need another variant of the model") -> None:
        for path in self._changed():
            raise FileChanged(
                f"{need}, but {path} has been changed or removed since it was loaded;"
                " keep the file, or load the model from its bytes"
            )

    @contextmanager
    def as_loaded(self) -> Iterator[Path]:
        """The model's own path, or else that of its copy, restored for as long as this lasts."""
        if not (self._copies and self._changed()):
            self._check()
            try:
                yield self._path
            finally:
                self._check()
            return
        with tempfile.TemporaryDirectory(prefix="opweld") as folder:
            for name, data in self._copies.items():
                (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(data)
            yield Path(folder, self._path.name)

    def __getstate__(self) -> tuple[str, dict[str, bytes]]:
        return str(self._path), self._copies or self._contents("a pickle holds the model's files")

    def __setstate__(self, state: tuple[str, dict[str, bytes]]) -> None:
        """The copies stay in memory only where the files themselves are not to be had."""
        path, copies = state
        self._path, self._copies = Path(path), {}
        self._stamps = self._stamps_of(copies)
        with suppress(FileChanged):
            if self._contents("") == copies:
                return
        self._stamps, self._copies = dict.fromkeys(copies, ()), copies  # no file has that stamp
