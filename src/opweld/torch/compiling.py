"""Compiling a segment's module, or taking it from the disk cache."""

from collections.abc import Sequence

import torch

from opweld.backend.target import host
from opweld.compiler.driver import Compilation
from opweld.ir import Module, Symbol
from opweld.ir.printer import format_with_weights
from opweld.passes.target.layout import CallingConvention
from opweld.rewrite import Rule
from opweld.runtime.program import Program
from opweld.runtime.system import pages
from opweld.runtime.workspace import Workspace
from opweld.store.cache import ModelEntry, get_or_compile
from opweld.torch.freezing import with_shared_weights

_WORKSPACES: list[Workspace] = []  # shared by all segments, since they run one after another


def _entry(module: Module, calling: CallingConvention) -> ModelEntry:
    text, constants = format_with_weights(module)
    source = b"".join([text.encode(), *(array.tobytes() for array in constants.values())])
    strides = {
        place: ["any" if isinstance(s, Symbol) and s.signed else s for s in layout.strides]
        for place, layout in calling.layouts.items()
    }
    return ModelEntry(source, (strides, calling.destinations))


def compiled(
    module: Module, calling: CallingConvention, rules: Sequence[Rule], *, frozen: bool
) -> Program:
    threads = torch.get_num_threads()
    image = get_or_compile(
        Compilation(module, host(), threads, rules=rules, calling=calling).image,
        None if frozen or rules else _entry(module, calling),
    )
    program = Program(with_shared_weights(image) if frozen else image, threads)
    program.spare_workspaces = _WORKSPACES
    pages.prime_malloc()  # PyTorch allocates each call's results
    return program
