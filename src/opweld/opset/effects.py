"""Which operations may run where the model would not have run them."""

from opweld.ir import Composite, Operation, Trait
from opweld.opset.elementwise import div
from opweld.opset.sources import read_size


def may_fault(op: Operation) -> bool:
    """Whether some data makes it fail. Sizes that make it fail are its `requirements`."""
    definition = op.definition
    if isinstance(definition, Composite):
        return any(map(may_fault, definition.trace(op.operands, op.attributes)))
    if definition is read_size:
        return not op.defines[0].signed
    if definition is div:
        return op.result.dtype.is_integer
    return definition.has(Trait.MAY_FAULT) or bool(op.regions)
