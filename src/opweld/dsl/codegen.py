"""From LLVM IR to object code."""

import threading
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from opweld.dsl.target import Target

_lock = threading.Lock()  # target machines are shared, and are not thread-safe


@cache
def _machine(target: Target, optimise: bool) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2 if optimise else 0, reloc="pic", codemodel="small"
    )


def object_code(source: str, target: Target, *, optimise: bool) -> bytes:
    with _lock, llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        machine = _machine(target, optimise)
        module.data_layout = str(machine.target_data)
        module.verify()
        if optimise:
            # Kernels arrive vectorised and unrolled; they need only scalar clean-up and hoisting.
            options = llvm.create_pipeline_tuning_options(speed_level=1)
            options.loop_vectorization = options.slp_vectorization = False
            options.loop_unrolling = options.loop_interleaving = False
            passes = llvm.create_pass_builder(machine, options)
            passes.getModulePassManager().run(module, passes)
        return bytes(machine.emit_object(module))
