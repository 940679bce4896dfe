"""The one way to a compiled program: from a pack, from the disk cache, or else from the compiler.

A failure of the cache is never an error: the program is compiled again.
"""

import gc
import hashlib
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from opweld.backend.target import host
from opweld.errors import Error
from opweld.runtime.image import Image
from opweld.runtime.system import forks
from opweld.store import build, cache_folder
from opweld.store.hashing import digest
from opweld.store.snapshot import FileSnapshot
from opweld.store.writing import write_whole

_WORTH_COLLECTING = 2**24  # bytes of weights


class Stale(Exception):
    """A model pack or kernel pack has no usable code. Arguments: the pack, why, and the remedy."""


class Entry(Protocol):
    """A cache entry. Both methods may raise `Error` or `OSError`."""

    def load(self) -> Image | None: ...

    def save(self, image: Image) -> None: ...


def get_or_compile(
    compile_: Callable[[], Image],
    entry: Entry | None = None,
    packed: Callable[[], Image] | None = None,
) -> Image:
    if packed:
        try:
            return packed()
        except Stale as stale:
            message = "not using the code in {}, as {}; `{}` can bring it up to date"
            warnings.warn(message.format(*stale.args), stacklevel=1)
    with suppress(Error, OSError, ValueError):
        if entry and (image := entry.load()):
            return image
    with forks.COMPILING:
        image = compile_()
    if entry and not image.has_users_code:
        if image.size < cache_folder.limit():
            with suppress(Error, OSError):
                entry.save(image)
        cache_folder.trim_after_write(image.size)
    if image.size > _WORTH_COLLECTING:
        gc.collect()  # the IR has reference cycles, which keep the unpacked weights alive
    return image


class ModelEntry:
    """The cache entry of one model, compiled for this machine with some options.

    It is two files. The first, named by the model's own content, lists its external data. The
    second, the image, is named by the content of those files as well.
    """

    def __init__(self, source: FileSnapshot | bytes, options: object) -> None:
        self._source, self._options = source, options

    def listing(self) -> Path:
        if isinstance(source := self._source, bytes):
            name, content = "", hashlib.sha256(source).hexdigest()
        else:  # error messages quote its name
            name, content = source.path.name, source.hash_of(source.path.name)
        key = digest(build.compiler_identity(), host(), self._options, name, content)
        return cache_folder.location() / f"{key}.files"

    def _image_path(self, listing: Path, files: Iterable[str]) -> Path:
        contents = () if isinstance(self._source, bytes) else map(self._source.hash_of, files)
        return listing.with_name(f"{digest(listing.stem, *contents)}.image")

    def load(self) -> Image | None:
        listing = self.listing()
        path = self._image_path(listing, filter(None, listing.read_text("utf-8").split("\0")))
        image = Image.from_file(path)
        cache_folder.mark_used(path, listing)
        return image

    def save(self, image: Image) -> None:
        listing, files = self.listing(), image.interface.files
        path = self._image_path(listing, files)
        write_whole(path, lambda file: image.write(file, path.stem), private=True)
        write_whole(listing, lambda file: file.write("\0".join(files).encode()), private=True)
