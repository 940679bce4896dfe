"""The one operation through which a compiled program calls a user's Python function."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from opweld.dtypes import DType
from opweld.errors import Unsupported
from opweld.ir import Operation, Shape, TensorType, Trait, Value, primitive
from opweld.ir.printer import explain
from opweld.ir.sizes import symbols_in


@dataclass(frozen=True, eq=False, repr=False)
class PythonFunction:
    name: str
    call: Callable[..., Any]

    def __repr__(self) -> str:
        return f"<{self.name} at {id(self):#x}>"


@primitive(
    lambda *operands, function, dtype, shape: function.call(*operands),
    Trait.INTERNAL | Trait.MAY_FAULT,
)
def callback(*operands: Value, function: PythonFunction, dtype: DType, shape: Shape) -> TensorType:
    return TensorType(dtype, shape)


def call_python(op: Operation) -> Value:
    """The `callback` that computes an operation by its reference function."""
    if symbols_in(list(op.attributes.values())):
        raise Unsupported(explain(op, "a Python function's attributes cannot be symbolic"))
    assert op.definition.reference is not None
    function = PythonFunction(op.name, partial(op.definition.reference, **op.attributes))
    return callback(*op.operands, function=function, dtype=op.result.dtype, shape=op.result.shape)
