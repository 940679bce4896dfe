"""An operation of your own that a Python function computes, in the middle of a native program."""

import numpy as np
import onnx

import opweld
from opweld import extend
from opweld.ir import TensorType, check


@extend.python_operation(np.linalg.det)
def determinant(x):
    check(x.rank >= 2 and x.dtype.is_float, "needs matrices of floats")
    return TensorType(x.dtype, x.shape[:-2])


OPERATORS = {"Det": determinant}

if __name__ == "__main__":
    text = """<ir_version: 8, opset_import: ["" : 17]>
        volume (float[n,2,2] x) => (float[n] y) { d = Det(x)  y = Abs(d) }"""
    model = opweld.load(onnx.parser.parse_model(text).SerializeToString(), operators=OPERATORS)
    print(model.run({"x": np.float32([[[1, 2], [3, 4]]])})["y"])
    print(model.report())
