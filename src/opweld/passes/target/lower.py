"""Lowering: replacing each operation that has no kernel with ones that do."""

from collections.abc import Sequence

import opweld.kernels  # noqa: F401  (fills the registry)
from opweld.backend.target import Tiling
from opweld.errors import Unsupported
from opweld.ir import Composite, Module, Operation, Trait, Value
from opweld.ir.printer import explain
from opweld.kernels.core.declaration import Device, verdicts
from opweld.kernels.core.registry import find, kernels_on, request_of
from opweld.opset.callbacks import call_python
from opweld.opset.folding import FoldingBuilder
from opweld.passes.target.products import LOWERINGS


def lower(module: Module, tiling: Tiling) -> None:
    while pending := [op for op in module.body.walk() if _lacks_kernel(op)]:
        for op in pending:
            with FoldingBuilder.at(op):
                op.replace_with(_replacement(op, tiling))


def _lacks_kernel(op: Operation) -> bool:
    if op.definition.is_structural and not op.definition.is_built_in:
        raise Unsupported(explain(op, "has no kernel, so a rule must replace it"))
    return not op.definition.is_structural and find(op) is None


def _replacement(op: Operation, tiling: Tiling) -> Sequence[Value]:
    definition = op.definition
    if definition in LOWERINGS:
        results = LOWERINGS[definition](tiling, *op.operands, **op.attributes)
        return [results] if isinstance(results, Value) else results
    if isinstance(definition, Composite):
        return definition.expand_all(op.operands, op.attributes)
    if definition.has(Trait.PYTHON):
        return [call_python(op)]
    candidates = [each.declaration for each in kernels_on(Device.CPU, definition)]
    reasons = f"\n{verdicts(candidates, request_of(op))}" if candidates else ""
    raise Unsupported(explain(op, f"there is no kernel for {op.result.dtype}") + reasons)
