"""The disk cache of compiled programs. Whatever goes wrong with it costs only time."""

import contextlib
import hashlib
import os
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import BinaryIO

import platformdirs

from opweld.dsl.target import Target, llvm_version
from opweld.runtime.image import Image

PRIVATE, SHARED = 0o700, 0o755
_SETTLED_NS = 2 * 10**9  # a file younger than this can change again without its times changing


def directory() -> Path:
    return Path(os.environ.get("OPWELD_CACHE_DIR") or platformdirs.user_cache_dir("opweld"))


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@cache
def compiler_identity() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return _digest(llvm_version(), hashlib.sha256(b"".join(map(Path.read_bytes, sources))).digest())


def write_whole(path: Path, write: Callable[[BinaryIO], object], mode: int = PRIVATE) -> None:
    """Create a file, whole or not at all."""
    for folder in reversed(path.parents):
        if not folder.exists():
            folder.mkdir(mode, exist_ok=True)
    handle, draft = tempfile.mkstemp(".partial", dir=path.parent)
    try:
        with os.fdopen(handle, "wb") as file:
            write(file)
        Path(draft).chmod(mode & 0o666)
        Path(draft).replace(path)
    finally:
        Path(draft).unlink(missing_ok=True)


def _store(path: Path, write: Callable[[BinaryIO], object]) -> None:
    with contextlib.suppress(OSError):
        write_whole(path, write)


def content_hash(source: Path | bytes) -> str:
    """The SHA-256 of a file, remembered for as long as its size, times and inode stay the same."""
    if isinstance(source, bytes):
        return hashlib.sha256(source).hexdigest()
    status = source.stat()
    identity = (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
    memo = directory() / f"{_digest(source.resolve(), identity)}.hash"
    with contextlib.suppress(OSError, ValueError):
        digest, check = memo.read_text().split()
        if check == _digest(digest):
            return digest
    settled = time.time_ns() - status.st_ctime_ns > _SETTLED_NS
    with source.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if settled:
        _store(memo, lambda file: file.write(f"{digest} {_digest(digest)}".encode()))
    return digest


class Entry:
    """The place in the cache for one model, compiled for one target with some options.

    An entry is two files. The first, named by the model's own content, lists its external data.
    The second, the image, is named by the content of those files as well.
    """

    def __init__(self, source: Path | bytes, target: Target, options: object) -> None:
        self._source, self._opened = source, time.time_ns()
        name = source.name if isinstance(source, Path) else ""  # error messages quote it
        self._key = _digest(compiler_identity(), target, options, name, content_hash(source))
        self._listing = directory() / f"{self._key}.files"

    def _paths(self, files: Iterable[str]) -> list[Path]:
        folder = self._source.parent if isinstance(self._source, Path) else Path()
        return [folder / name for name in files]

    def _image_path(self, files: Iterable[str]) -> Path:
        return directory() / f"{_digest(self._key, *map(content_hash, self._paths(files)))}.image"

    def load(self) -> Image | None:
        try:
            path = self._image_path(filter(None, self._listing.read_text("utf-8").split("\0")))
            with path.open("rb") as file:
                return Image.read(file, os.fstat(file.fileno()).st_size)
        except (OSError, ValueError):
            return None

    def save(self, image: Image) -> None:
        files = image.interface.files
        with contextlib.suppress(OSError):
            path = self._image_path(files)
            read = self._paths(files) + ([self._source] if isinstance(self._source, Path) else [])
            if all(each.stat().st_ctime_ns <= self._opened for each in read):  # else it is stale
                _store(path, image.write)
                _store(self._listing, lambda file: file.write("\0".join(files).encode()))
