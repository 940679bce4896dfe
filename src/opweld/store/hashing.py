"""The SHA-256 of a model's file, which is slow enough to be worth caching.

A write through a memory map need not change any time stamp. So the whole file is always read, and a
cached hash counts only if the file's CRC-32, which is several times as quick, is unchanged.
"""

import hashlib
import os
import stat
import zlib
from contextlib import suppress
from functools import partial
from io import FileIO
from pathlib import Path

from opweld.errors import Error
from opweld.runtime.system import pages
from opweld.runtime.system.threads import in_parallel
from opweld.store import cache_folder, writing

_WORTH_REMEMBERING = 1 << 20  # bytes
_SPAN = 1 << 22  # bytes that have a CRC of their own, so that threads can share the work
_BLOCK = 1 << 18  # which stays in the CPU's cache


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def content_hash(path: Path) -> str:
    """It may raise `OSError`."""
    if not stat.S_ISREG(path.stat().st_mode):  # reading a pipe or a device may never end
        raise OSError(0, "it is not a regular file", str(path))
    with FileIO(path) as file:
        status = os.fstat(file.fileno())
        if status.st_size < _WORTH_REMEMBERING:
            return hashlib.sha256(file.readall()).hexdigest()
        memo = _memo(status)
        if found := _cached_hash(memo, path, status.st_size):
            return found
        sha256, crcs = hashlib.sha256(), []
        span = pages.allocate("a buffer", _SPAN).data
        while count := file.readinto(span):
            sha256.update(span[:count])
            crcs.append(zlib.crc32(span[:count]))
    found = sha256.hexdigest()
    if cache_folder.limit():
        with suppress(Error):
            line = f"{found} {digest(memo.name, found, crcs)}".encode()
            writing.write_whole(memo, lambda file: file.write(line), private=True)
    return found


def is_large(path: Path) -> bool:
    with suppress(OSError):
        return path.stat().st_size >= _SPAN
    return False


def is_new(path: Path) -> bool:
    """Whether it is a large file that has not been hashed before."""
    with suppress(OSError):
        return is_large(path) and not _memo(path.stat()).exists()
    return False


def _memo(status: os.stat_result) -> Path:
    """A CRC is easy to forge, so the cached hash is also keyed by the file's identity."""
    stamp = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return cache_folder.location() / f"{digest(stamp)}.hash"


def _cached_hash(memo: Path, path: Path, size: int) -> str | None:
    try:
        found, check = memo.read_text().split()
    except (OSError, ValueError):
        return None
    crcs = in_parallel([partial(_crc, path, start) for start in range(0, size, _SPAN)])
    if check != digest(memo.name, found, crcs):
        return None
    cache_folder.mark_used(memo)
    return found


def _crc(path: Path, start: int) -> int:
    crc, block = 0, memoryview(bytearray(_BLOCK))
    with FileIO(path) as file:
        file.seek(start)
        for _ in range(_SPAN // _BLOCK):
            crc = zlib.crc32(block[: file.readinto(block)], crc)
    return crc
