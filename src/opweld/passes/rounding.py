"""Whether a rewrite may change a quotient's last bit."""

from opweld import opset
from opweld.ir import Composite, Operation, Trait, Value
from opweld.opset import rare
from opweld.rewrite import need

_ROUNDINGS = (opset.floor, opset.ceil, rare.round_even, rare.trunc, rare.fmod)
_STEPS = (*_ROUNDINGS, opset.equal, opset.less, opset.less_equal)
_MOVES = (opset.concat, opset.gather, opset.pad, opset.reduce_max, opset.reduce_min, opset.relu)
_INEXACT = (opset.exp, opset.log, opset.erf, opset.tanh, opset.sin, opset.cos)
_FURTHEST = 64  # operations


def need_inexact_use(operand: Value) -> None:
    """Decline if a division of or by this value must be exact, as in floor(x / 41) at x = 41."""
    pending = [op.result for op in operand.users if op.definition is opset.div]
    seen: set[Operation] = set()
    while pending:
        for op in pending.pop().users:
            need(len(seen) < _FURTHEST and not _is_step(op), "the quotient may have to be exact")
            if op not in seen and _keeps_exactness(op):
                pending.append(op.result)
            seen.add(op)


def _is_step(op: Operation) -> bool:
    """Or leads into or out of a region, where one may be."""
    if op.definition.is_structural:
        return bool(op.regions or op.parent)
    return op.definition in _STEPS or not op.result.dtype.is_float


def _keeps_exactness(op: Operation) -> bool:
    definition = op.definition
    if definition in _MOVES or definition.has(Trait.VIEW):
        return True
    plain = definition not in _INEXACT and not isinstance(definition, Composite)
    return plain and definition.has(Trait.ELEMENTWISE)
