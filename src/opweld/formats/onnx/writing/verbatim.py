"""ONNX nodes that go through the passes whole, and are written as they are.

Runtimes have kernels for these very operators. Their translations would be written as larger and
slower graphs or, if they draw random numbers, not at all.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import onnx

from opweld.dtypes import i64
from opweld.errors import Unsupported
from opweld.formats.common.imported import Operators
from opweld.formats.onnx.functions import schema_at
from opweld.formats.onnx.table import TRANSLATIONS, Node
from opweld.formats.onnx.writing.graph import GraphWriter
from opweld.ir import Builder, Module, Operation, TensorType, Trait, Value, current_builder
from opweld.ir.definition import no_regions, structural
from opweld.opset import literal

QUANTISED = re.compile(r"\bQ[A-Z]|[Qq]uantize|Integer|NBits|Bnb4|NhwcMaxPool")
RECURRENT = ("LSTM", "GRU", "RNN")
_RANDOM = re.compile("Random|Bernoulli|Multinomial|Dropout")


@structural(regions=no_regions, traits=Trait.INTERNAL)
def onnx_node(*operands: Value, operator: str, template: bytes, since: int, draws: bool) -> None:
    """`template` is the node, with a placeholder for each input and output that is present.

    If it `draws` random numbers, a last operand is their key. That is not written, but it stops
    the passes from merging two draws, or from hoisting one out of a loop.
    """


def nodes_with(
    types: Sequence[TensorType | None],
    operator: str,
    inputs: Sequence[Value | None],
    attributes: dict[str, Any],
    since: int = 0,
    key: Value | None = None,
) -> list[Value | None]:
    """Build a node. None is an input or an output that is left out."""
    domain, _, op_type = operator.rpartition(".")
    ins, outs = (["_" if each else "" for each in side] for side in (inputs, types))
    given = {name: value for name, value in attributes.items() if value != []}
    template = onnx.helper.make_node(op_type, ins, outs, domain=domain or None, **given)
    about = {"operator": operator, "template": template.SerializeToString(), "since": since}
    op = current_builder().create(
        onnx_node,
        [x for x in (*inputs, key) if x],
        about | {"draws": key is not None},
        types=[type for type in types if type],
    )
    results = iter(op.results)
    return [next(results) if type else None for type in types]


def node(
    type: TensorType, operator: str, *inputs: Value | None, since: int = 0, **attributes: Any
) -> Value:
    """Build a node that has one output."""
    (result,) = nodes_with([type], operator, inputs, attributes, since)
    assert result is not None
    return result


def operator_of(op: Operation) -> str:
    """The operator of a node that is kept whole, or else nothing."""
    return op.attributes["operator"] if op.definition is onnx_node else ""


def _keeping(operator: str) -> Callable[..., Any]:
    """The usual translation checks the node and gives its types, and is then dead code."""

    def translate(*inputs: Value | None, node: Node, **attributes: Any) -> Any:
        keys: list[Value] = []

        def random_key(seed: float | None) -> Value:
            keys.append(node.random_key(seed))
            return keys[-1]

        results = TRANSLATIONS[operator](replace(node, random_key=random_key), inputs, attributes)
        if _RANDOM.match(operator) and not keys:
            return results
        types = [
            result.type if isinstance(result, Value) and name else None
            for result, name in zip(results, node.outputs, strict=False)
        ]
        schema = schema_at(operator, "", node.opset)
        since = schema.since_version if schema else 0
        return nodes_with(types, operator, inputs, attributes, since, *keys[:1])

    return translate


def kept_operators() -> Operators:
    """The translations with which to read a model that will be written as ONNX."""
    return {
        name: _keeping(name)
        for name in TRANSLATIONS
        if QUANTISED.search(name) or _RANDOM.match(name) or name in RECURRENT
    }


def forget_random_keys(module: Module) -> None:
    """Number the draws instead, so that the module needs no random state."""
    draws = (op for op in module.walk() if op.definition is onnx_node and op.attributes["draws"])
    for number, op in enumerate(draws):
        with Builder.at(op):
            op.set_operand(len(op.operands) - 1, literal(number, i64))


def write_node(w: GraphWriter, op: Operation) -> list[str]:
    if w.opset < (since := op.attributes["since"]):
        place = f"\n    from {op.location}" if op.location else ""
        raise Unsupported(f"{operator_of(op)}: needs opset {since} or later{place}")
    proto = onnx.NodeProto.FromString(op.attributes["template"])
    names = [w.fresh(result.name or proto.op_type) for result in op.results]
    for places, given in ((proto.input, map(w.name, op.operands)), (proto.output, iter(names))):
        places[:] = [place and next(given) for place in places]
    proto.name = names[0]
    w.nodes.append(proto)
    return names
