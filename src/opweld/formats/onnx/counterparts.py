"""The element-wise operations that are exactly an ONNX operator, for reading and for writing."""

from opweld import opset
from opweld.ir import Definition
from opweld.opset import libm

COUNTERPARTS: dict[Definition[...], str] = {
    definition: definition.name.title()
    for definition in (
        *(opset.add, opset.sub, opset.mul, opset.div, opset.neg, opset.absolute),
        *(opset.floor, opset.ceil, opset.sqrt, opset.exp, opset.log, opset.sin, opset.cos),
        *(opset.tanh, opset.erf, opset.relu, opset.sigmoid, opset.equal, opset.less, opset.where),
        *(opset.logical_and, opset.logical_or, opset.logical_not, libm.round_even),
    )
}
COUNTERPARTS |= {
    libm.C_FUNCTIONS[name]: name.title()
    for name in ("tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh")
}
COUNTERPARTS[opset.less_equal] = "LessOrEqual"
