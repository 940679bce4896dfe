"""Walking an ONNX graph, and translating it node by node."""

from collections import ChainMap, Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from opweld.dtypes import Array
from opweld.errors import Error, Unsupported
from opweld.formats.imported import Imported, Operators
from opweld.formats.onnx.nodes import all_nodes
from opweld.formats.onnx.tensors import TensorReader, input_type
from opweld.formats.onnx.translation import TRANSLATIONS, Node, Subgraph, Translation
from opweld.ir import Location, TensorType, Value, build_module, check, current_builder
from opweld.opset import constant
from opweld.opset.folding import FoldingBuilder

_DEFAULT_DOMAIN = ("", "ai.onnx")
_OLDEST_OPSET = 7

Scope = ChainMap[str, Value]


def read(
    source: Path | bytes, overridden: Collection[str] = (), operators: Operators | None = None
) -> Imported:
    """Translate a model. The `overridden` initializers become inputs, and the rest constants."""
    file = source.name if isinstance(source, Path) else ""
    model = _parse(source, file or "the model")
    graph = model.graph
    translations = TRANSLATIONS | {name: Translation(f) for name, f in (operators or {}).items()}
    _refuse_unknown_operators(graph, translations, file or "the model")
    opset = max((o.version for o in model.opset_import if o.domain in _DEFAULT_DOMAIN), default=0)
    if opset < _OLDEST_OPSET and not TRANSLATIONS.keys().isdisjoint(operator_counts(graph)):
        raise Unsupported(f"the model uses opset {opset}; the oldest supported is {_OLDEST_OPSET}")
    tensors = TensorReader(source.parent if isinstance(source, Path) else None)
    defaults = {tensor.name for tensor in graph.initializer}
    inputs: dict[str, TensorType] = {
        info.name: input_type(info)
        for info in graph.input
        if info.name not in defaults or info.name in overridden
    }
    body = partial(
        _Reader(opset, file, tensors, translations).graph, graph, list(inputs), ChainMap()
    )
    module = build_module(inputs, body, [info.name for info in graph.output], FoldingBuilder)
    overridable = tuple(info.name for info in graph.input if info.name in defaults)
    size_names = {
        info.name: {
            i: d.dim_param for i, d in enumerate(info.type.tensor_type.shape.dim) if d.dim_param
        }
        for info in graph.output
    }
    return Imported(module, tuple(tensors.files), overridable, size_names, model)


def default_values(
    model: onnx.ModelProto, names: Collection[str], folder: Path | None
) -> dict[str, Array]:
    """Of those of the named inputs that have an initializer."""
    return {
        t.name: TensorReader(folder).read(t) for t in model.graph.initializer if t.name in names
    }


def _parse(source: Path | bytes, name: str) -> onnx.ModelProto:
    try:
        data = source.read_bytes() if isinstance(source, Path) else source
        model: onnx.ModelProto = onnx.ModelProto.FromString(data)
    except OSError as error:
        raise Error(f"cannot read {source!s}: {error.strerror}") from None
    except DecodeError:
        raise Error(f"{name} is not an ONNX file, or is cut short") from None
    check(model.HasField("graph"), f"{name} is not an ONNX file: it holds no graph")
    return model


def _operator(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in _DEFAULT_DOMAIN else f"{node.domain}.{node.op_type}"


def operator_counts(graph: onnx.GraphProto) -> Counter[str]:
    return Counter(map(_operator, all_nodes(graph.node)))


def _refuse_unknown_operators(graph: onnx.GraphProto, known: Collection[str], name: str) -> None:
    used = operator_counts(graph)
    if unknown := sorted(used.keys() - set(known)):
        listing = "".join(f"\n    {op} ({used[op]} node{'s' * (used[op] > 1)})" for op in unknown)
        raise Unsupported(f"{name} uses operators that opweld does not support:{listing}")


@dataclass
class _Reader:
    opset: int
    file: str
    tensors: TensorReader
    translations: dict[str, Translation]

    def graph(
        self, graph: onnx.GraphProto, names: Sequence[str], outer: Scope, *arguments: Value
    ) -> list[Value]:
        scope = outer.new_child(dict(zip(names, arguments, strict=True)))
        for tensor in graph.initializer:
            if tensor.name not in names:
                self._define(scope, tensor.name, constant(value=self.tensors.read(tensor)))
        builder = current_builder()
        enclosing = builder.location
        for node in graph.node:
            builder.location = Location((node.name or next(iter(node.output), ""),), self.file)
            builder.result_name = next(iter(node.output), "")
            try:
                self._node(node, scope)
            except Error as error:
                if "\n" not in str(error):  # or it names its operation and place already
                    error.args = (f"{node.op_type}: {error}\n    from {builder.location}",)
                elif any(each.type == each.GRAPH for each in node.attribute):
                    error.args = (f"{error}\n    at or within {node.op_type} {builder.location}",)
                raise
        builder.location = enclosing
        return [_look_up(scope, info.name) for info in graph.output]

    def _node(self, node: onnx.NodeProto, scope: Scope) -> None:
        inputs = [_look_up(scope, name) if name else None for name in node.input]
        attributes = {each.name: self._attribute(each, scope) for each in node.attribute}
        results = self.translations[_operator(node)](
            Node(self.opset, tuple(node.output)), inputs, attributes
        )
        for name in filter(None, node.output[len(results) :]):
            raise Unsupported(f'the output "{name}" is not supported')
        for name, value in zip(node.output, results, strict=False):
            self._define(scope, name, value)

    def _attribute(self, attribute: onnx.AttributeProto, scope: Scope) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.GraphProto):
            names = [info.name for info in value.input]
            return Subgraph(partial(self.graph, value, names, scope), len(names))
        if isinstance(value, onnx.TensorProto):
            return self.tensors.read(value)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    @staticmethod
    def _define(scope: Scope, name: str, value: Value) -> None:
        scope[name] = value
        value.name = value.name or name


def _look_up(scope: Scope, name: str) -> Value:
    check(name in scope, f'the tensor "{name}" is used before it is defined')
    return scope[name]
