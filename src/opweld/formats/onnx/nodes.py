"""Walking lists of ONNX nodes."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from opweld.errors import Error
from opweld.formats.onnx.messages import pb

DEFAULT_DOMAIN = ("", "ai.onnx")

# By an attribute's type, the field that has its value. A list's field is named after its type.
_FIELDS = {"FLOAT": "f", "INT": "i", "STRING": "s", "TENSOR": "t", "GRAPH": "g", "TYPE_PROTO": "tp"}
_TYPES = {number: name for name, number in pb.AttributeProto.AttributeType.items()}


def attribute_value(attribute: pb.AttributeProto) -> Any:
    type = _TYPES[attribute.type]
    value = getattr(attribute, _FIELDS.get(type) or type.lower())
    return list(value) if type.endswith("S") else value


def operator_of(node: pb.NodeProto) -> str:
    return node.op_type if node.domain in DEFAULT_DOMAIN else f"{node.domain}.{node.op_type}"


def subgraphs(node: pb.NodeProto) -> list[pb.GraphProto]:
    return [each.g for each in node.attribute if each.type == pb.AttributeProto.GRAPH]


def all_nodes(nodes: Iterable[pb.NodeProto]) -> Iterator[pb.NodeProto]:
    """The nodes, and all the nodes in their subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def _reads(node: pb.NodeProto) -> set[str]:
    """Its inputs, and the names that its subgraphs take from outside."""
    names = set(node.input)
    for graph in subgraphs(node):
        own = {each.name for each in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        names |= {each.name for each in graph.output}.union(*map(_reads, graph.node)) - own
    return names - {""}


def in_order(nodes: Sequence[pb.NodeProto]) -> Iterator[pb.NodeProto]:
    """A topological order, which keeps the listed order where it can."""
    maker = {name: i for i, node in reversed(list(enumerate(nodes))) for name in node.output}
    waits = [{maker[name] for name in _reads(node) if name in maker} for node in nodes]
    followers: list[list[int]] = [[] for _ in nodes]
    for i, earlier in enumerate(waits):
        for each in earlier:
            followers[each].append(i)
    ready = [i for i, earlier in enumerate(waits) if not earlier]
    while ready:
        yield nodes[i := heapq.heappop(ready)]
        for follower in followers[i]:
            waits[follower].remove(i)
            if not waits[follower]:
                heapq.heappush(ready, follower)
    for node, earlier in zip(nodes, waits, strict=True):
        if earlier:
            raise Error(f'the graph has a cycle, which node "{name_of(node)}" is in or follows')


def name_of(node: pb.NodeProto) -> str:
    return str(node.name or next(iter(node.output), ""))


def without_dead_nodes(nodes: Sequence[pb.NodeProto], outputs: Iterable[str]) -> list[pb.NodeProto]:
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.output):
            kept.append(node)
            needed.update(name for inner in all_nodes([node]) for name in inner.input)
    return kept[::-1]
