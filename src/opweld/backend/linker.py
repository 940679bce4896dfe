"""Loading object code into this process. A warm start needs nothing else of the DSL."""

import sys
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import llvmlite.binding as llvm

LLVM_LOCK = llvm.ffi.lib._lock._lock  # which llvmlite holds during each call of LLVM


class Library:
    """Linked code. It is unloaded when this object is dropped."""

    def __init__(
        self, objects: Iterable[bytes], exports: Iterable[str], imports: Mapping[str, int]
    ) -> None:
        builder = llvm.JITLibraryBuilder().add_current_process()
        for code in objects:
            builder.add_object_img(code)
        for name in exports:
            builder.export_symbol(name)
        for name, address in imports.items():
            builder.import_symbol(name, address)
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        # A JIT for each library, since one keeps about 10 kB of everything it has ever linked.
        jit = llvm.create_lljit_compiler(use_jit_link=sys.platform != "win32")
        self._tracker = builder.link(jit, "opweld")
        # Threads may run the code until the process ends.
        weakref.finalize(self, _unload, self._tracker, jit).atexit = False

    def __getitem__(self, name: str) -> int:
        return int(self._tracker[name])


def _unload(tracker: Any, jit: Any) -> None:
    """In this order, which the garbage collector alone would not keep."""
    tracker.close()
    jit.close()
