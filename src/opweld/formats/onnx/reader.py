"""From an ONNX file to a module."""

from collections import ChainMap, Counter
from collections.abc import Collection, Sequence
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from opweld.dtypes import Array
from opweld.errors import Error, NotAModel, Unsupported
from opweld.formats.imported import Imported, Operators
from opweld.formats.onnx import microsoft, operators  # noqa: F401  (they fill the table)
from opweld.formats.onnx.functions import default_opset, schema_at, standard_schema
from opweld.formats.onnx.interface import description_of, input_item, input_types, output_tensors
from opweld.formats.onnx.nodes import DEFAULT_DOMAIN, all_nodes, operator_of, subgraphs
from opweld.formats.onnx.tensors import TensorReader, external_fields
from opweld.formats.onnx.translation import TRANSLATIONS, Translation
from opweld.formats.onnx.translator import Randomness, Translator
from opweld.formats.questions import Oracle, Question
from opweld.ir import Module, Value, build_module, current_builder
from opweld.opset.folding import FoldingBuilder
from opweld.runtime.facts import NO_FACTS, Facts
from opweld.runtime.image import TensorInfo

_OLDEST_OPSET = 7


def read(source: Path | bytes, facts: Facts = NO_FACTS, own: Operators | None = None) -> Imported:
    """Translate a model. Initializers that are not overridden become constants."""
    file = source.name if isinstance(source, Path) else ""
    model = _parse(source, file or "the model")
    translations = TRANSLATIONS | {name: Translation(f) for name, f in (own or {}).items()}
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    _refuse_unknown_operators(model, translations, file or "the model")
    declared, tensors = (
        description_of(model),
        TensorReader(source.parent if isinstance(source, Path) else None),
    )
    inputs = [*declared.inputs, *(x for x in declared.overridable if x.name in facts.overridden)]
    try:
        if facts.ranks is None and (info := next((x for x in inputs if not x.is_plain), None)):
            raise Question(f'what input "{info.name}" holds', build_module({}, tuple))
        opset = default_opset(model.opset_import)
        translator = Translator(
            opset, file, tensors, translations, functions, Oracle(facts.answers), Randomness()
        )
        module, question = _module(translator, model.graph, inputs, facts), ""
    except Question as asked:
        module, question = asked.probe, asked.subject
    return Imported(module, tuple(tensors.files), declared, model, question)


def _module(
    translator: Translator, graph: onnx.GraphProto, inputs: Sequence[TensorInfo], facts: Facts
) -> Module:
    types = {name: type for info in inputs for name, type in input_types(info, facts).items()}
    outputs: dict[str, Value] = {}

    def body(*arguments: Value) -> list[Value]:
        translator.randomness.block = current_builder().block
        tensors = dict(zip(types, arguments, strict=True))
        given = {info.name: input_item(info, facts, tensors) for info in inputs}
        for info, item in zip(
            graph.output, translator.graph(graph, given, ChainMap()), strict=True
        ):
            outputs.update(output_tensors(info.name, item))
        return list(outputs.values())

    return Module(build_module(types, body, builder=FoldingBuilder).body, tuple(outputs))


def default_values(
    model: onnx.ModelProto, names: Collection[str], folder: Path | None
) -> dict[str, Array]:
    """Of those of the named inputs that have an initializer."""
    return {
        t.name: TensorReader(folder).read(t) for t in model.graph.initializer if t.name in names
    }


def external_files(path: Path) -> set[str]:
    model = _parse(path, path.name)
    nodes = _every_node(model)
    graphs = [model.graph, *(graph for node in nodes for graph in subgraphs(node))]
    tensors = [tensor for graph in graphs for tensor in graph.initializer]
    tensors += [attribute.t for node in nodes for attribute in node.attribute]
    return {
        external_fields(t).get("location", "") for t in tensors if t.data_location == t.EXTERNAL
    }


def _parse(source: Path | bytes, name: str) -> onnx.ModelProto:
    try:
        data = source.read_bytes() if isinstance(source, Path) else source
        model: onnx.ModelProto = onnx.ModelProto.FromString(data)
    except OSError as error:
        raise Error(f"cannot read {source!s}: {error.strerror}") from None
    except DecodeError:
        raise NotAModel(f"{name} is not an ONNX file, or is cut short") from None
    if not model.HasField("graph"):
        raise NotAModel(f"{name} is not an ONNX file: it holds no graph")
    return model


def operator_counts(graph: onnx.GraphProto) -> Counter[str]:
    return Counter(map(operator_of, all_nodes(graph.node)))


def _every_node(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """Of the graph, and of the model's functions that it reaches."""
    bodies = {(f.domain, f.name, f.overload): f.node for f in model.functions}
    nodes = list(all_nodes(model.graph.node))
    for node in nodes:
        nodes += all_nodes(bodies.pop((node.domain, node.op_type, node.overload), ()))
    return nodes


def _refuse_unknown_operators(model: onnx.ModelProto, known: Collection[str], name: str) -> None:
    opset, local = default_opset(model.opset_import), {(f.domain, f.name) for f in model.functions}
    unknown: Counter[str] = Counter()
    for node in _every_node(model):
        operator = operator_of(node)
        if not (
            operator in known
            or (node.domain, node.op_type) in local
            or standard_schema(node, opset)
        ):
            unknown[operator] += 1
        elif opset < _OLDEST_OPSET and node.domain in DEFAULT_DOMAIN:
            oldest = schema_at(node.op_type, "", _OLDEST_OPSET)
            if oldest and oldest.since_version > opset:
                raise Unsupported(
                    f"the model uses {operator} of opset {opset}; the oldest supported is {_OLDEST_OPSET}"
                )
    if unknown:
        listing = "".join(
            f"\n    {op} ({n} node{'s' * (n > 1)})" for op, n in sorted(unknown.items())
        )
        raise Unsupported(f"{name} uses operators that opweld does not support:{listing}")
