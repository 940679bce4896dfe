"""Where compiled operators come from: this process, a pack, the cache, or else the compiler."""

from __future__ import annotations

import contextlib
import hashlib
import io
import os
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from opweld.dsl.target import Target, host
from opweld.errors import Error
from opweld.ops.graph import Graph
from opweld.runtime import forks
from opweld.runtime.image import Image
from opweld.runtime.program import Program
from opweld.runtime.threads import thread_count
from opweld.store import cache, cache_folder, writing
from opweld.store.kernel_pack import Manifest, digest


class Folder:
    """Kernels on disk: a manifest and a binary for each, in a folder for each operator."""

    def __init__(self, path: Path, *, private: bool = False) -> None:
        self.path, self._is_private = path, private

    def place_of(self, graph: Graph) -> Path:
        name = f"{graph.dtypes[-1]}-{digest(graph.to_json())[:16]}.json"
        return self.path / graph.operator / name

    def manifests(self) -> Iterator[tuple[Path, Manifest]]:
        return ((path, Manifest.read(path)) for path in sorted(self.path.glob("*/*.json")))

    def add(self, graph: Graph, interface: dict[str, Any], image: Image, target: Target) -> None:
        binary = io.BytesIO()
        image.write(binary)
        sha256 = hashlib.sha256(binary.getbuffer()).hexdigest()
        manifest = Manifest(
            graph, interface, cache.compiler_identity(), target.triple, target.needs, sha256
        )
        place = self.place_of(graph)
        writing.make_folders(place.parent, private=self._is_private)
        with writing.replacing(
            place.with_suffix(".bin"), place, private=self._is_private
        ) as drafts:
            drafts[0].write_bytes(binary.getbuffer())
            drafts[1].write_bytes(manifest.text().encode())


def _image(place: Path, manifest: Manifest) -> Image:
    path = place.with_suffix(".bin")
    try:
        data = path.read_bytes()
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    whole = hashlib.sha256(data).hexdigest() == manifest.sha256
    if not (whole and (image := Image.read(io.BytesIO(data), len(data)))):
        raise Error(f"the kernel {path} is damaged: it is not the one that its manifest describes")
    return image


def misfit(manifest: Manifest, target: Target) -> str:
    """Why a binary cannot run on the target, if it cannot."""
    if manifest.interface["device"] != "cpu":
        return f"it is for {manifest.interface['device']}"
    if manifest.compiler != cache.compiler_identity():
        return "another version of opweld or LLVM built it"
    if manifest.triple != target.triple:
        return f"it is for {manifest.triple}"
    lacking = sorted(manifest.features - target.needs)
    return f"this CPU lacks {', '.join(lacking[:4])}" if lacking else ""


def pack_at(path: Path) -> dict[Graph, tuple[Path, Manifest]]:
    found = {each.graph: (place, each) for place, each in Folder(path.absolute()).manifests()}
    if not found:
        raise Error(f"{path} is not a kernel pack: it has no manifest")
    return found


def cached() -> Folder:
    return Folder(cache_folder.location() / "kernels", private=True)


class Store:
    def __init__(self) -> None:
        self._programs: dict[Graph, Program] = {}
        self._packed: dict[Graph, tuple[Path, Manifest]] = {}
        self._named_by_environment = ""
        self._lock = forks.Lock(threading.RLock)

    def use_pack(self, path: str | os.PathLike[str]) -> None:
        """Take kernels from a folder that `opweld kernels build` wrote. It is only read."""
        with self._lock:
            self._packed |= pack_at(Path(path))

    def program(self, graph: Graph, interface: dict[str, Any]) -> Program:
        with self._lock:
            if (named := os.environ.get("OPWELD_KERNELS", "")) != self._named_by_environment:
                for path in filter(None, named.split(os.pathsep)):
                    self.use_pack(path)
                self._named_by_environment = named
            if graph not in self._programs:
                image = self._from_pack(graph) or _from_cache(graph) or _compile(graph, interface)
                self._programs[graph] = Program(image, thread_count(None))
            return self._programs[graph]

    def _from_pack(self, graph: Graph) -> Image | None:
        if graph not in self._packed:
            return None
        place, manifest = self._packed[graph]
        if reason := misfit(manifest, host()):
            pack = place.parents[1]
            message = f"compiling anew, as {reason}; `opweld kernels build {pack}` updates the pack"
            warnings.warn(message, stacklevel=1)
            return None
        return _image(place, manifest)


def _from_cache(graph: Graph) -> Image | None:
    place = cached().place_of(graph)
    with contextlib.suppress(Error):
        manifest = Manifest.read(place)
        if manifest.graph == graph and not misfit(manifest, host()):
            cache_folder.mark_used(place, place.with_suffix(".bin"))
            return _image(place, manifest)
    return None


def _compile(graph: Graph, interface: dict[str, Any]) -> Image:
    with forks.COMPILING:
        image = graph.compile(host())
    with contextlib.suppress(Error):  # a cache that cannot be written costs only time
        cached().add(graph, interface, image, host())
    cache_folder.make_up_for(image.size)
    return image


STORE = Store()
