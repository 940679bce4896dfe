"""A rewrite rule of your own: log(exp(x) + 1), spelled so that it cannot overflow."""

import numpy as np
import onnx

import opweld
from opweld.opset import absolute, exp, log, relu


@opweld.rule(lambda x: log(exp(x) + 1))
def stable_softplus(x):
    opweld.need(x.dtype.is_float, "x is not a float")
    return relu(x) + log(1 + exp(-absolute(x)))


if __name__ == "__main__":
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
        softplus (float[n] x) => (float[n] y) <float one = {1}> {
            e = Exp(x)  s = Add(one, e)  y = Log(s)
        }""").SerializeToString()
    x = np.float32([0, 1000])
    print(opweld.load(model).run({"x": x})["y"])
    print(opweld.load(model, rules=[stable_softplus]).run({"x": x})["y"])
