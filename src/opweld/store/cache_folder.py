"""The cache's folder: where it is, who may write to it, and how large it may grow."""

import contextlib
import os
import re
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from opweld.errors import Error
from opweld.store.writing import make_folders

NOWHERE = Path(os.devnull)  # nothing can be read from it, or written to it

_DEFAULT_LIMIT = "10G"
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_BLOCK = 4096  # bytes that the smallest file takes up
_ABANDONED = 3600  # seconds, after which a temporary file's writer is taken to be dead
_FILES_PER_ENTRY = 4
_MOST_OBJECTS = 4096  # each is quick to compile again, and more would slow every listing down
_SLOW_LISTING, _REUSE_FACTOR = (
    0.005,
    100,
)  # seconds; a slower count is reused that many times longer
_folder_sizes: dict[Path, tuple[int, float]] = {}  # a folder's bytes, and when to count them again
# The folder may be one that holds a user's other files, and those are never deleted.
_OURS = {
    "*": re.compile(r"[0-9a-f]{64}\.(image|seal|source|files|hash|object)|opweld-\w+\.partial"),
    "kernels/*/*": re.compile(r"\w+-[0-9a-f]{16}\.(json|bin)|opweld-\w+\.partial"),
}


class File(NamedTuple):
    used: float  # when it was last written or read
    size: int
    path: Path


def location() -> Path:
    """A folder that no other user can write to, since what it holds is run as code."""
    try:
        folder = Path(os.environ.get("OPWELD_CACHE_DIR") or _default_folder())
        make_folders(folder, private=True)
        if not hasattr(os, "geteuid") or _is_private(folder.stat()):
            return folder
        make_folders(folder := folder / f"user-{os.geteuid()}", private=True)
        if _is_private(folder.lstat()):
            return folder
    except (Error, OSError, RuntimeError):  # the last is for a user with no home
        return NOWHERE
    warnings.warn(f"the cache is off, as other users can write to {folder}", stacklevel=1)
    return NOWHERE


def _default_folder() -> Path:
    import platformdirs  # imported late: loading a model pack does not need it

    return Path(platformdirs.user_cache_dir("opweld")).expanduser()


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def limit() -> int:
    """In bytes."""
    setting = os.environ.get("OPWELD_CACHE_SIZE") or _DEFAULT_LIMIT
    if not (found := re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?) ?([kmgt]?)b?", setting.lower())):
        raise Error(f"OPWELD_CACHE_SIZE must be a size such as 500M or 20G, not {setting!r}")
    return int(float(found[1]) * _UNITS[found[2]])


def files() -> Iterator[File]:
    folder = location()
    for pattern, ours in _OURS.items():
        with contextlib.suppress(OSError):
            for path in folder.glob(pattern):
                if ours.fullmatch(path.name):
                    with contextlib.suppress(OSError):  # another process has evicted it
                        status = path.stat()
                        yield File(_last_use(path, status), max(status.st_size, _BLOCK), path)


def seal_of(image: Path) -> Path:
    return image.with_suffix(".seal")


def _last_use(path: Path, status: os.stat_result) -> float:
    """A sealed image's own times must not change, so its seal is marked instead."""
    if path.suffix == ".image":
        with contextlib.suppress(OSError):
            return seal_of(path).stat().st_mtime
    return status.st_mtime


def mark_used(*paths: Path) -> None:
    with contextlib.suppress(OSError):
        for path in paths:
            os.utime(path)


def trim(most_bytes: int) -> int:
    """Delete abandoned temporary files, and evict by LRU. Returns the bytes that remain."""
    total, kept, objects, now = 0, 0, 0, time.time()
    for used, size, path in sorted(files(), reverse=True):
        objects += path.suffix == ".object"
        is_abandoned = path.suffix == ".partial" and now - used > _ABANDONED
        is_unwanted = is_abandoned or (path.suffix == ".object" and objects > _MOST_OBJECTS)
        total += 0 if is_unwanted else size
        if is_unwanted or total > most_bytes:
            with contextlib.suppress(OSError):
                path.unlink()
        else:
            kept = total
    return kept


def trim_after_write(added: int, files_added: int = _FILES_PER_ENTRY) -> None:
    """Listing many files is slow, so trimming may be put off while there is room."""
    folder, most, began = location(), limit(), time.monotonic()
    size, due = _folder_sizes.get(folder, (0, began))
    size += added + files_added * _BLOCK
    if size > most or began >= due:
        size = trim(most)
        taken = time.monotonic() - began
        due = began + _REUSE_FACTOR * taken * (taken > _SLOW_LISTING)
    _folder_sizes[folder] = size, due
