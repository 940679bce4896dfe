"""The compiled operators of this process, and the kernel packs that it takes them from."""

import os
import threading
from pathlib import Path
from typing import Any

from opweld.backend.target import host
from opweld.ops.graph import compilation
from opweld.runtime.program import Program
from opweld.runtime.system import forks
from opweld.store.cache import get_or_compile
from opweld.store.kernel_pack import Graph, KernelEntry, StoredKernel, open_pack


class Programs:
    def __init__(self) -> None:
        self._programs: dict[Graph, Program] = {}
        self._packed: dict[Graph, StoredKernel] = {}
        self._environment_paths = ""
        self._lock = forks.Lock(threading.RLock)

    def use_pack(self, path: str | os.PathLike[str]) -> None:
        """Take kernels from a folder that `opweld kernels build` wrote. It is only read."""
        with self._lock:
            self._packed |= {kernel.graph: kernel for kernel in open_pack(Path(path))}

    def get(self, graph: Graph, interface: dict[str, Any]) -> Program:
        with self._lock:
            if (named := os.environ.get("OPWELD_KERNELS", "")) != self._environment_paths:
                for path in filter(None, named.split(os.pathsep)):
                    self.use_pack(path)
                self._environment_paths = named
            if graph not in self._programs:
                image = get_or_compile(
                    lambda: compilation(graph, host()).image(),
                    KernelEntry(graph, interface),
                    self._packed[graph].image if graph in self._packed else None,
                )
                self._programs[graph] = Program(image)
            return self._programs[graph]


PROGRAMS = Programs()
