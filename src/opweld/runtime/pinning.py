"""A model's files as they were when it was loaded, for the variants that are compiled later."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from opweld.errors import Error


class FileChanged(Error):
    """What a variant would be compiled from is no longer the model that was loaded."""


def _stamp(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


class PinnedFiles:
    """Make it before the model is first read, so that a change in the meantime is noticed too."""

    def __init__(self, path: Path) -> None:
        self._path, self._stamps = path, {path.name: _stamp(path)}
        self._copies: dict[str, bytes] = {}

    def keep(self, others: Iterable[str], most_bytes: int) -> None:
        """Watch these files beside the model as well, and copy them all if they are this small."""
        folder = self._path.parent
        self._stamps = {name: _stamp(folder / name) for name in others} | self._stamps
        if sum(stamp[0] for stamp in self._stamps.values() if stamp) <= most_bytes:
            with suppress(OSError, FileChanged):
                copies = {name: (folder / name).read_bytes() for name in self._stamps}
                self._check()
                self._copies = copies

    def _changed(self) -> list[Path]:
        folder = self._path.parent
        return [folder / name for name, old in self._stamps.items() if _stamp(folder / name) != old]

    def _check(self) -> None:
        for path in self._changed():
            raise FileChanged(
                f"these inputs need another variant of the model, but {path} has been changed or"
                " removed since it was loaded; keep the file, or load the model from its bytes"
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
