"""The disk cache of compiled programs. Whatever goes wrong with it costs only time."""

import contextlib
import hashlib
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import BinaryIO

from opweld.dsl.target import Target, llvm_version
from opweld.runtime import cache_folder
from opweld.runtime.cache_folder import PRIVATE, SHARED
from opweld.runtime.image import Image
from opweld.runtime.pinning import stamp

__all__ = ["PRIVATE", "SHARED", "Entry", "compiler_identity", "digest", "write_whole"]

_SETTLED_NS = 2 * 10**9  # a file younger than this can change again without its times changing


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@cache
def compiler_identity() -> str:
    sources = hashlib.sha256()
    for folder, inner, names in os.walk(Path(__file__).parents[1]):  # quicker than `rglob`
        inner[:] = sorted({*inner} - {"__pycache__"})
        for name in sorted(name for name in names if name.endswith(".py")):
            sources.update(Path(folder, name).read_bytes())
    version = sys.modules["opweld"].__version__  # a frozen application has no sources
    return digest(version, llvm_version(), sources.digest())


def write_whole(path: Path, write: Callable[[BinaryIO], object], mode: int = PRIVATE) -> None:
    """Create a file, whole or not at all."""
    cache_folder.make_folders(path.parent, mode)
    handle, draft = tempfile.mkstemp(".partial", "opweld-", path.parent)
    try:
        with os.fdopen(handle, "wb") as file:
            write(file)
        Path(draft).chmod(mode & 0o666)
        Path(draft).replace(path)
    finally:
        Path(draft).unlink(missing_ok=True)


def _content_hash(source: Path | bytes, folder: Path) -> str:
    """The SHA-256 of a file, remembered for as long as its size, times and inode stay the same."""
    if isinstance(source, bytes):
        return hashlib.sha256(source).hexdigest()
    identity = stamp(source)
    memo = folder / f"{digest(str(source.resolve()), identity)}.hash"
    with contextlib.suppress(OSError, ValueError):
        found, check = memo.read_text().split()
        if check == digest(memo.name, found):
            cache_folder.mark_used(memo)
            return found
    settled = time.time_ns() - source.stat().st_ctime_ns > _SETTLED_NS
    with source.open("rb") as file:
        found = hashlib.file_digest(file, "sha256").hexdigest()
    if settled and stamp(source) == identity and cache_folder.limit():
        with contextlib.suppress(OSError):
            write_whole(memo, lambda f: f.write(f"{found} {digest(memo.name, found)}".encode()))
    return found


class Entry:
    """The place in the cache for one model, compiled for one target with some options.

    An entry is two files. The first, named by the model's own content, lists its external data.
    The second, the image, is named by the content of those files as well.
    """

    def __init__(self, source: Path | bytes, target: Target, options: object) -> None:
        self._source, self._opened = source, time.time_ns()
        self._stamp, self._folder = self._source_stamp(), cache_folder.location()
        name = source.name if isinstance(source, Path) else ""  # error messages quote it
        content = _content_hash(source, self._folder)
        self._key = digest(compiler_identity(), target, options, name, content)
        self._listing = self._folder / f"{self._key}.files"

    def _source_stamp(self) -> object:
        return isinstance(self._source, Path) and stamp(self._source)

    def _paths(self, files: Iterable[str]) -> list[Path]:
        folder = self._source.parent if isinstance(self._source, Path) else Path()
        return [folder / name for name in files]

    def _image_path(self, files: Iterable[str]) -> Path:
        contents = (_content_hash(path, self._folder) for path in self._paths(files))
        return self._folder / f"{digest(self._key, *contents)}.image"

    def load(self) -> Image | None:
        try:
            path = self._image_path(filter(None, self._listing.read_text("utf-8").split("\0")))
            with path.open("rb") as file:
                image = Image.read(file, os.fstat(file.fileno()).st_size, path.stem)
        except (OSError, ValueError):
            return None
        cache_folder.mark_used(path, self._listing)
        return image

    def save(self, image: Image) -> None:
        files, limit = image.interface.files, cache_folder.limit()
        with contextlib.suppress(OSError):
            if image.size < limit:
                path = self._image_path(files)
                if not self._is_stale(files):
                    write_whole(path, lambda file: image.write(file, path.stem))
                    write_whole(self._listing, lambda file: file.write("\0".join(files).encode()))
        cache_folder.make_up_for(image.size)

    def _is_stale(self, files: Iterable[str]) -> bool:
        """Whether a file, or a link to one, has changed since the compiler could have read it."""
        statuses = (status for each in self._paths(files) for status in (each.stat(), each.lstat()))
        changed = any(status.st_ctime_ns > self._opened for status in statuses)
        return changed or self._source_stamp() != self._stamp
