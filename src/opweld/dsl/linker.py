"""Loading object code into this process. A warm start needs nothing else of the DSL."""

import itertools
import sys
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import llvmlite.binding as llvm

LLVM_LOCK = llvm.ffi.lib._lock._lock  # which llvmlite holds during each call of LLVM
_serials = itertools.count()


@cache
def _jit() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=sys.platform != "win32")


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
        self._tracker = builder.link(_jit(), f"opweld{next(_serials)}")

    def __getitem__(self, name: str) -> int:
        return int(self._tracker[name])
