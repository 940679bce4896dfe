"""Nodes with operands and attributes of the right kinds, but of any ranks and values."""

import inspect

import numpy as np
import onnx
from onnx import helper, numpy_helper

from opweld.formats.onnx.functions import standard_schema
from opweld.formats.onnx.table import TRANSLATIONS
from tools.fuzz.mutations import float_, integer

NEWEST_OPSET = onnx.defs.onnx_opset_version()
_WORDS = ("", "linear", "cubic", "reflect", "avg", "TF", "ij,jk", "SAME_UPPER", "Relu", "gguf:q4_0")
_KINDS = {"Sequence[int]": "INTS", "Sequence[float]": "FLOATS", "Sequence[str]": "STRINGS"}
_KINDS |= {"int": "INT", "float": "FLOAT", "str": "STRING"}


def operators():
    """Those that are translated, and those that are expanded into the standard's bodies."""
    names = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    expanded = (n for n in names if standard_schema(onnx.NodeProto(op_type=n), NEWEST_OPSET))
    return sorted({*TRANSLATIONS, *expanded})


def _signature(operator):
    """The least and most inputs, and each attribute's type and whether it is required."""
    if onnx.defs.has(operator):
        schema = onnx.defs.get_schema(operator)
        attributes = {n: (a.type.name, a.required) for n, a in sorted(schema.attributes.items())}
        return schema.min_input, min(schema.max_input, len(schema.inputs) + 1), attributes
    parameters = TRANSLATIONS[operator].signature.parameters.values()
    inputs = [p for p in parameters if p.kind < p.VAR_POSITIONAL]
    attributes = {
        p.name: (kind, p.default is p.empty)
        for p in parameters
        if p.kind is p.KEYWORD_ONLY
        for kind in [_KINDS.get(inspect.formatannotation(p.annotation).rpartition(".")[2])]
    }
    if any(p.kind is p.VAR_KEYWORD for p in parameters) and "Attention" in operator:
        attributes |= {"num_heads": ("INT", True), "qkv_hidden_sizes": ("INTS", False)}
    return sum(p.default is p.empty for p in inputs), len(inputs) or 5, attributes


def _value(kind, chance):
    if kind.endswith("S"):
        return [_value(kind[:-1], chance) for _ in range(chance.randint(1, 4))]
    if kind == "INT":
        return chance.choice([0, 1, 1, 2, integer(chance), integer(chance)])
    return float_(chance) if kind == "FLOAT" else chance.choice(_WORDS)


def random_node(operator, chance):
    """A model of that one node, and its inputs."""
    least, most, declared = _signature(operator)
    attributes = {
        name: _value(kind, chance)
        for name, (kind, required) in declared.items()
        if kind in _KINDS.values() and chance.random() < (0.97 if required else 0.25)
    }
    names = [f"x{i}" for i in range(chance.randint(least, max(least, most)))]
    inputs, weights, feeds = [], [], {}
    usual_rank, usual_size = chance.randint(0, 5), chance.choice([1, 2, 2, 3, 4])
    for name in names:
        rank = chance.choice([usual_rank, usual_rank, chance.randint(0, 4), 0, 1])
        shape = [chance.choice([usual_size] * 6 + [0, 1, 2, 3]) for _ in range(rank)]
        dtype = chance.choice(["f4"] * 5 + ["i8"] * (5 if rank < 2 else 1) + ["u1", "i4", "?"])
        number = _value("FLOAT" if dtype == "f4" else "INT", chance)
        with np.errstate(all="ignore"):
            array = np.full(shape, number).astype(dtype)
        if chance.random() < 0.4:
            weights.append(numpy_helper.from_array(array, name))
        else:
            element, feeds[name] = helper.np_dtype_to_tensor_dtype(array.dtype), array
            sizes = chance.choice([shape, [None] * rank])
            inputs.append(helper.make_tensor_value_info(name, element, sizes))
    domain, _, op_type = operator.rpartition(".")
    results = [f"y{i}" for i in range(chance.choice([1] * 6 + [0, 2, 3]))]
    node = helper.make_node(op_type, names, results, domain=domain, **attributes)
    outputs = [onnx.ValueInfoProto(name=name) for name in results]
    graph = helper.make_graph([node], "g", inputs, outputs, weights)
    opset = helper.make_opsetid("", chance.choice([NEWEST_OPSET] * 3 + [8, 10, 13]))
    return helper.make_model(graph, opset_imports=[opset]).SerializeToString(), feeds
