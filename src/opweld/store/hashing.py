"""The SHA-256 of a model's file, which is slow enough to be worth caching.

A write through a memory map need not change any time stamp. So the whole file is always read, and a
cached hash counts only if the file's CRC-32, which is several times as quick, is unchanged.
"""

import hashlib
import os
import stat
import zlib
from collections.abc import Iterator
from contextlib import suppress
from io import FileIO
from pathlib import Path

from opweld.errors import Error
from opweld.store import cache_folder, writing

_WORTH_REMEMBERING = 1 << 20  # bytes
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
        # A CRC is easy to forge, so the cached hash is also keyed by the file's identity.
        stamp = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        memo = cache_folder.location() / f"{digest(stamp)}.hash"
        if found := _cached_hash(memo, file):
            return found
        sha256, crc = hashlib.sha256(), 0
        for block in _blocks(file):
            sha256.update(block)
            crc = zlib.crc32(block, crc)
    found = sha256.hexdigest()
    if cache_folder.limit():
        with suppress(Error):
            line = f"{found} {digest(memo.name, found, crc)}".encode()
            writing.write_whole(memo, lambda file: file.write(line), private=True)
    return found


def _cached_hash(memo: Path, file: FileIO) -> str | None:
    try:
        found, check = memo.read_text().split()
    except (OSError, ValueError):
        return None
    crc = 0
    for block in _blocks(file):
        crc = zlib.crc32(block, crc)
    if check != digest(memo.name, found, crc):
        return None
    cache_folder.mark_used(memo)
    return found


def _blocks(file: FileIO) -> Iterator[memoryview]:
    buffer = memoryview(bytearray(_BLOCK))
    file.seek(0)
    while count := file.readinto(buffer):
        yield buffer[:count]
