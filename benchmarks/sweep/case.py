"""The notation for cases. In a shape such as "1x64x56?x56?", `?` marks a size that may vary."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import onnx.parser
from onnx import helper, numpy_helper

OPSET = 21


@dataclass(frozen=True)
class Operand:
    sizes: str
    dtype: str
    draw: Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]
    is_weight: bool = False
    label: str = ""

    @property
    def shape(self):
        return tuple(int(size.rstrip("?")) for size in self.sizes.split("x") if size)

    @property
    def symbolic_shape(self):
        """Equal sizes share a symbol."""
        sizes = filter(None, self.sizes.split("x"))
        return [f"n{size[:-1]}" if size.endswith("?") else int(size) for size in sizes]

    def __str__(self):
        dtype = "" if self.dtype == "float32" else f":{self.dtype}"
        return self.label or "w" * self.is_weight + (self.sizes.replace("?", "") or "1") + dtype


def normal(sizes, dtype="float32", scale=1.0):
    return Operand(sizes, dtype, lambda random, shape: random.standard_normal(shape, "f") * scale)


def uniform(sizes, low, high, dtype="float32"):
    return Operand(sizes, dtype, lambda random, shape: random.uniform(low, high, shape))


def integers(sizes, low, high, dtype="int64"):
    return Operand(sizes, dtype, lambda random, shape: random.integers(low, high, shape))


def mask(sizes, share=0.5):
    return Operand(sizes, "bool", lambda random, shape: random.random(shape) < share)


def distinct(sizes, high):
    return Operand(sizes, "int64", lambda random, shape: random.choice(high, shape, replace=False))


def weight(operand, dtype="float32"):
    return replace(
        normal(operand, dtype, 0.05) if isinstance(operand, str) else operand, is_weight=True
    )


def _operand(given):
    """A string is the shape of a float32 input. A number or a list is a constant."""
    if given is None or isinstance(given, Operand):
        return given
    if isinstance(given, str):
        return normal(given)
    value = np.asarray(given)
    if value.dtype == np.float64 and not isinstance(given, np.generic):
        value = value.astype(np.float32)
    sizes, label = "x".join(map(str, value.shape)), str(given).replace(" ", "")
    return Operand(sizes, value.dtype.name, lambda *_: value, True, label)


@dataclass(frozen=True)
class Case:
    """The nodes read `x0`, `x1` and so on, and write `y0`, `y1` and so on."""

    title: str
    nodes: tuple[onnx.NodeProto, ...]
    operands: tuple[Operand | None, ...]
    details: str = ""
    outputs: int = 1
    opset: int = OPSET
    is_symbolic: bool = False

    @property
    def may_vary(self):
        return any("?" in operand.sizes for operand in self.operands if operand)

    @property
    def name(self):
        parts = (self.title, *self.operands, self.details, "symbolic" * self.is_symbolic)
        return " ".join(map(str, filter(None, parts)))

    def arrays(self):
        random = np.random.default_rng(0)
        return {
            f"x{i}": np.asarray(operand.draw(random, operand.shape)).astype(operand.dtype)
            for i, operand in enumerate(self.operands)
            if operand
        }

    def model(self, arrays):
        """The model's bytes, and the arrays that a call gives it."""
        inputs, weights = [], []
        for (name, array), operand in zip(arrays.items(), filter(None, self.operands), strict=True):
            if operand.is_weight:
                weights.append(numpy_helper.from_array(array, name))
            else:
                shape = operand.symbolic_shape if self.is_symbolic else operand.shape
                kind = helper.np_dtype_to_tensor_dtype(array.dtype)
                inputs.append(helper.make_tensor_value_info(name, kind, shape))
        outputs = [helper.make_empty_tensor_value_info(f"y{i}") for i in range(self.outputs)]
        graph = helper.make_graph(self.nodes, "case", inputs, outputs, weights)
        opsets = [helper.make_opsetid("", self.opset)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        return model.SerializeToString(), {each.name: arrays[each.name] for each in inputs}


def node(operator, *given, outputs=1, opset=OPSET, **attributes):
    operands = tuple(map(_operand, given))
    names = [f"x{i}" if operand else "" for i, operand in enumerate(operands)]
    only = helper.make_node(operator, names, [f"y{i}" for i in range(outputs)], **attributes)
    details = " ".join(f"{name}={str(x).replace(' ', '')}" for name, x in attributes.items())
    return Case(operator, (only,), operands, details, outputs, opset)


def graph(title, text, *given, outputs=1, opset=OPSET):
    """Several nodes in ONNX's text form, for operators that cannot stand alone."""
    nodes = onnx.parser.parse_graph(f"case () => () {{ {text} }}").node
    return Case(title, tuple(nodes), tuple(map(_operand, given)), "", outputs, opset)
