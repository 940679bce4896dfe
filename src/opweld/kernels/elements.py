"""Kernels for element-wise operations and for the step of each reduction."""

import operator
from collections.abc import Callable
from functools import partial

from opweld import opset
from opweld.dsl import functions
from opweld.dsl.storage import convert
from opweld.dsl.values import Val, intrinsic, maximum, minimum, where
from opweld.dtypes import FLOATS, INTEGERS, DType
from opweld.ir import Definition
from opweld.kernels.registry import Form, kernel
from opweld.kernels.task import fault_if
from opweld.opset.reductions import MONOIDS

_CHEAP: dict[Definition[...], Callable[..., Val]] = {
    opset.neg: operator.neg,
    opset.absolute: abs,
    opset.floor: partial(intrinsic, "floor"),
    opset.ceil: partial(intrinsic, "ceil"),
    opset.logical_not: operator.invert,
    opset.add: operator.add,
    opset.sub: operator.sub,
    opset.mul: operator.mul,
    opset.maximum: maximum,
    opset.minimum: minimum,
    opset.logical_and: operator.and_,
    opset.logical_or: operator.or_,
    opset.equal: operator.eq,
    opset.less: operator.lt,
    opset.less_equal: operator.le,
    opset.where: where,
}
_COSTLY: dict[Definition[...], tuple[Callable[..., Val], int]] = {
    opset.div: (operator.truediv, 4),
    opset.sqrt: (partial(intrinsic, "sqrt"), 5),
    opset.exp: (functions.exp, 10),
    opset.erf: (functions.erf, 12),
    opset.tanh: (functions.tanh, 12),
    # LLVM turns these into a call to the C library for each lane.
    opset.log: (partial(intrinsic, "log"), 150),
    opset.sin: (partial(intrinsic, "sin"), 150),
    opset.cos: (partial(intrinsic, "cos"), 150),
    opset.power: (partial(intrinsic, "pow"), 250),
}

for _definition, _emit in _CHEAP.items():
    kernel(_definition, Form.ELEMENT)(_emit)
for _definition, (_emit, _cost) in _COSTLY.items():
    kernel(_definition, Form.ELEMENT, dtypes=FLOATS, cost=_cost)(_emit)
for _definition, (_combine, _) in MONOIDS.items():
    kernel(_definition, Form.REDUCTION)(_CHEAP[_combine])


@kernel(opset.cast, Form.ELEMENT)
def cast(x: Val, *, to: DType) -> Val:
    return convert(x, to)


@kernel(opset.div, Form.ELEMENT, dtypes=INTEGERS, cost=100)
def divide_integers(a: Val, b: Val) -> Val:
    fault_if(b == 0, "integer division by zero")
    if a.dtype.kind == "uint":
        return a / maximum(b, 1)
    # Both 0 and the lowest number divided by -1 would trap.
    return where(b == -1, -a, a / where((b == 0) | (b == -1), 1, b))
