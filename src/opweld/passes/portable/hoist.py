"""Loop-invariant code motion."""

from opweld.ir import Module, Operation, Symbol, Value
from opweld.opset import constant, if_, known_scalar, while_
from opweld.opset.effects import may_fault
from opweld.rewrite.log import Log


def hoist_invariants(module: Module, log: Log) -> None:
    for loop in reversed([op for op in module.walk() if op.definition is while_]):  # inner first
        assert loop.block is not None
        (body,) = loop.blocks
        varying: set[Value | Symbol] = {*body.arguments, *body.defines}
        always_runs = known_scalar(loop.operands[0])
        for op in list(body)[:-1]:
            whole = [op, *(inner for block in op.blocks for inner in block.walk())]
            invariant = all(varying.isdisjoint((*each.operands, *each.symbols)) for each in whole)
            if invariant and (always_runs or all(map(_cannot_fail, whole))) and not log.is_full:
                loop.block.insert(op, loop)
                if op.definition is not constant:
                    log.add("hoist_invariant", [op.name], [op.name], op.location)
            else:
                varying.update(op.results, op.defines)


def _cannot_fail(op: Operation) -> bool:
    """Whether it is safe to hoist out of a loop that may run zero times."""
    return not op.requirements and (op.definition is if_ or not may_fault(op))
