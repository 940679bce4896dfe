"""One ONNX node with sizes that only a call gives, beside a second opinion on it."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper
from onnx.reference import ReferenceEvaluator

import opweld
from tests.support.harness import assert_all_close

RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def integers(low, high, *shape, dtype=np.int64):
    return RANDOM.integers(low, high, shape).astype(dtype)


class Fixed:
    """An input that is an initializer."""

    def __init__(self, value, dtype=None):
        self.array = np.asarray(value, dtype)


def model_of(operator, inputs, outputs, opset, attributes):
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    given = dict(zip(names, inputs, strict=True))
    feeds = {name: np.asarray(x) for name, x in given.items() if name and not isinstance(x, Fixed)}
    declared = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim
        )
        for name, x in feeds.items()
    ]
    weights = [
        onnx.numpy_helper.from_array(x.array, name)
        for name, x in given.items()
        if isinstance(x, Fixed)
    ]
    wanted = [True] * outputs if isinstance(outputs, int) else outputs
    results = [f"y{i}" if each else "" for i, each in enumerate(wanted)]
    domain, _, op_type = operator.rpartition(".")
    node = helper.make_node(op_type, names, results, domain=domain, **attributes)
    graph = helper.make_graph(
        [node], "case", declared, [onnx.ValueInfoProto(name=y) for y in results if y], weights
    )
    imports = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=imports, ir_version=10), feeds


def by_onnx_runtime(model, feeds):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)


def by_reference(model, feeds):
    return ReferenceEvaluator(model).run(None, feeds)


def run(operator, *inputs, outputs=1, opset=21, **attributes):
    model, feeds = model_of(operator, inputs, outputs, opset, attributes)
    return list(opweld.load(model.SerializeToString()).run(feeds).values())


def agree(operator, *inputs, outputs=1, opset=21, judge=by_onnx_runtime, looser=5, **attributes):
    model, feeds = model_of(operator, inputs, outputs, opset, attributes)
    loaded = opweld.load(model.SerializeToString())
    assert_all_close(loaded.run(feeds).values(), map(np.asarray, judge(model, feeds)), looser)
    return loaded
