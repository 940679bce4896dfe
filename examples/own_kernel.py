"""An operation of your own, whose kernel is vectorised, threaded and fused with its neighbours."""

import numpy as np
import onnx

import opweld
from opweld import extend
from opweld.ir import Trait


@extend.primitive(lambda x, *, limit: limit * np.tanh(x / limit), Trait.ELEMENTWISE)
def soft_cap(x, *, limit: float):
    return x.type


@extend.element_kernel(soft_cap)
def soft_cap_kernel(x, *, limit):
    return limit * extend.tanh(x / limit)


OPERATORS = {"com.example.SoftCap": soft_cap}

if __name__ == "__main__":
    text = """<ir_version: 8, opset_import: ["" : 17, "com.example" : 1]>
        capped (float[n] x) => (float[n] y) {
            s = Add(x, x)  y = com.example.SoftCap<limit=30.0>(s)
        }"""
    model = opweld.load(onnx.parser.parse_model(text).SerializeToString(), operators=OPERATORS)
    print(model.run({"x": np.float32([0, 1000])})["y"])
    print(model.report())
