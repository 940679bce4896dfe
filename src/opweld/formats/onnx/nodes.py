"""Walking lists of ONNX nodes."""

import heapq
from collections.abc import Iterable, Iterator, Sequence

import onnx

from opweld.errors import Error

DEFAULT_DOMAIN = ("", "ai.onnx")


def operator_of(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in DEFAULT_DOMAIN else f"{node.domain}.{node.op_type}"


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [each.g for each in node.attribute if each.type == onnx.AttributeProto.GRAPH]


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """The nodes, and all the nodes in their subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def _reads(node: onnx.NodeProto) -> set[str]:
    """Its inputs, and the names that its subgraphs take from outside."""
    names = set(node.input)
    for graph in subgraphs(node):
        own = {each.name for each in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        names |= {each.name for each in graph.output}.union(*map(_reads, graph.node)) - own
    return names - {""}


def in_order(nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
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


def name_of(node: onnx.NodeProto) -> str:
    return str(node.name or next(iter(node.output), ""))


def without_dead_nodes(
    nodes: Sequence[onnx.NodeProto], outputs: Iterable[str]
) -> list[onnx.NodeProto]:
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.output):
            kept.append(node)
            needed.update(name for inner in all_nodes([node]) for name in inner.input)
    return kept[::-1]
