"""The disk cache of compiled programs. Whatever goes wrong with it costs only time."""

import contextlib
import hashlib
import os
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from opweld.dsl.target import Target, llvm_version
from opweld.errors import Error
from opweld.runtime.image import Image
from opweld.store import cache_folder
from opweld.store.hashing import digest
from opweld.store.snapshot import PinnedFiles
from opweld.store.writing import write_whole


@cache
def compiler_identity() -> str:
    sources = hashlib.sha256()
    for folder, inner, names in os.walk(Path(__file__).parents[1]):  # quicker than `rglob`
        inner[:] = sorted({*inner} - {"__pycache__"})
        for name in sorted(name for name in names if name.endswith(".py")):
            sources.update(Path(folder, name).read_bytes())
    version = sys.modules["opweld"].__version__  # a frozen application has no sources
    return digest(version, llvm_version(), sources.digest())


class Entry:
    """The place in the cache for one model, compiled for one target with some options.

    An entry is two files. The first, named by the model's own content, lists its external data.
    The second, the image, is named by the content of those files as well.
    """

    def __init__(self, source: PinnedFiles | bytes, target: Target, options: object) -> None:
        self._source, self._folder = source, cache_folder.location()
        if isinstance(source, bytes):
            name, content = "", hashlib.sha256(source).hexdigest()
        else:  # error messages quote its name
            name, content = source.path.name, source.hash_of(source.path.name)
        self._key = digest(compiler_identity(), target, options, name, content)
        self._listing = self._folder / f"{self._key}.files"

    def _image_path(self, files: Iterable[str]) -> Path:
        contents = () if isinstance(self._source, bytes) else map(self._source.hash_of, files)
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
        with contextlib.suppress(Error, OSError):
            if image.size < limit:
                path, listing = self._image_path(files), "\0".join(files).encode()
                write_whole(path, lambda file: image.write(file, path.stem), private=True)
                write_whole(self._listing, lambda file: file.write(listing), private=True)
        cache_folder.make_up_for(image.size)
