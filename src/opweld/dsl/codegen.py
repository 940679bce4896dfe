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


def _tidy(module: Any, machine: Any) -> None:
    """Kernels arrive vectorised and unrolled, and the code generator hoists what is invariant.

    LLVM's whole -O1 would double the time to compile, for the same speed.
    """
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))


def object_code(source: str, target: Target, *, optimise: bool) -> bytes:
    with _lock, llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        machine = _machine(target, optimise)
        module.data_layout = str(machine.target_data)
        module.verify()
        if optimise:
            _tidy(module, machine)
        return bytes(machine.emit_object(module))
