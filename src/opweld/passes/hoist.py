"""Moving work that no trip changes out of loops."""

from opweld.ir import Module, Operation, Symbol, Value
from opweld.opset import constant, known_scalar, while_
from opweld.opset.effects import may_fault
from opweld.rewrite.log import Log


def hoist_invariants(module: Module, log: Log) -> None:
    for loop in reversed([op for op in module.walk() if op.definition is while_]):  # inner first
        assert loop.block is not None
        (body,) = loop.blocks
        varying: set[Value | Symbol] = {*body.arguments, *body.defines}
        always_runs = known_scalar(loop.operands[0])
        for op in list(body)[:-1]:
            invariant = not op.regions and varying.isdisjoint((*op.operands, *op.symbols))
            if invariant and (always_runs or _cannot_fail(op)) and not log.is_full:
                loop.block.insert(op, loop)
                if op.definition is not constant:
                    log.add("hoist_invariant", [op.name], [op.name], op.location)
            else:
                varying.update(op.results, op.defines)


def _cannot_fail(op: Operation) -> bool:
    """For a loop that may make no trip, and so must not meet the checks of its body."""
    return not op.requirements and not may_fault(op)
