"""Dividing an ATen graph into native segments, and the nodes between them that PyTorch runs.

PyTorch runs what computes nothing on tensors (Python numbers, checks, and the views that the graph
returns), and the operators that we lack. A view is also translated anew in each segment that reads
it, so only tensors that own their memory cross a segment's edge.
"""

from __future__ import annotations

import operator
import warnings
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from opweld.errors import Error, Unsupported
from opweld.formats.aten.sizes import expression
from opweld.formats.aten.translator import example_of
from opweld.rewrite import Rule
from opweld.torch.native import Native
from opweld.torch.segment import Boundary, Segment, is_view

aten = torch.ops.aten
_CHECKS = (
    "_assert",
    "sym_constrain",
    "_local_scalar_dense",
    "_record_function",
    "_functional_assert",
)
_HEAVY = (aten.mm.default, aten.convolution_backward.default)
_PIECES, _SMALLEST_PIECE = 10, 4 << 20  # cuts of a backward graph; the least bytes that one frees
_warned: set[str] = set()


class Settings(NamedTuple):
    """The backend's options."""

    fallback: bool = True
    freezing: bool = False
    rules: Sequence[Rule] = ()


class Role(Enum):
    INFERENCE = auto()
    FORWARD = auto()
    BACKWARD = auto()


def _computes_nothing(node: Node) -> bool:
    if node.op != "call_function" or is_view(node):
        return True
    if not isinstance(node.target, torch._ops.OperatorBase):
        return not isinstance(example_of(node), torch.Tensor) or node.target is operator.getitem
    name = str(node.target).partition(".")[2]
    return name.startswith((*_CHECKS, "sym_"))


def owner(node: Node) -> Node:
    while is_view(node):
        node = node.all_input_nodes[0]
    return node


def byte_count(node: Node) -> int:
    """The size of a node's tensor when it was traced, or 0 if it is not a tensor."""
    if not isinstance(x := example_of(node), torch.Tensor):
        return 0
    count: Any = x.numel()
    return (count if isinstance(count, int) else count.node.hint or 0) * x.itemsize


def _cuts(graph: GraphModule) -> set[Node]:
    """Where to split a backward graph, so that it frees saved tensors as it goes, as eager does."""
    last_use = {owner(x): node for node in graph.graph.nodes for x in node.all_input_nodes}
    freed: dict[Node, int] = {}
    for saved in graph.graph.find_nodes(op="placeholder"):
        if saved in last_use and not saved.name.startswith("primals"):
            freed[last_use[saved]] = freed.get(last_use[saved], 0) + byte_count(saved)
    piece, held, cuts = max(sum(freed.values()) // _PIECES, _SMALLEST_PIECE), 0, set()
    for node in graph.graph.nodes:
        if held >= piece and node.target in _HEAVY:  # a cut before these loses no fusion
            cuts.add(node)
            held = 0
        held += freed.get(node, 0)
    return cuts


class _Divider:
    def __init__(self, graph: GraphModule, settings: Settings) -> None:
        self.graph, self.settings = graph, settings
        self.steps: list[Node | Segment] = []
        self.sources: dict[Any, Node] = {}  # for each size, a node that it can be read from
        self.homes: dict[Node, Segment] = {}
        self.segment = Segment(graph, self.sources)

    def close(self) -> None:
        self.steps += [self.segment, *self.segment.waiting]
        self.segment = Segment(self.graph, self.sources)

    def add(self, node: Node) -> None:
        inputs = node.all_input_nodes
        if node.target is operator.getitem and inputs[0] in self.homes:
            self.homes[node] = home = self.homes[inputs[0]]
            home.add(node)
        elif node.target is aten._assert_tensor_metadata.default:
            return
        elif _computes_nothing(node):
            (self.segment.waiting if self.segment.precedes(node) else self.steps).append(node)
            self.segment.note(node)
        else:
            self._compute(node)
        example = example_of(node)
        has_shape = isinstance(example, torch.Tensor) and not example.is_nested
        for size in example.shape if has_shape else [example]:
            if isinstance(size, torch.SymInt):
                self.sources.setdefault(expression(size), node)

    def _compute(self, node: Node) -> None:
        try:
            try:
                self.segment.add(node)
            except Boundary:
                self.close()
                self.segment.add(node)
            self.homes[node] = self.segment
        except Error as error:
            fall_back(str(node.target), str(error).partition("\n")[0], self.settings)
            self.close()
            self.steps.append(node)


def fall_back(name: str, reason: str, settings: Settings) -> None:
    if not settings.fallback:
        raise Unsupported(f"opweld cannot compile {name}, as {reason}") from None
    warn_once(name, reason)


def warn_once(name: str, reason: str) -> None:
    if name not in _warned:
        _warned.add(name)
        warnings.warn(f"opweld runs {name} in eager, as {reason}", stacklevel=1)


def _frozen(graph: GraphModule, metadata: Any) -> set[Node]:
    inputs = graph.graph.find_nodes(op="placeholder")
    written = {
        node.args[0]
        for node in graph.graph.find_nodes(op="call_function", target=aten.copy_.default)
    }
    changed = {inputs[i] for i, info in enumerate(metadata.input_info) if info.mutates_data}
    return {inputs[i] for i in metadata.static_input_indices} - written - changed


def partition(graph: GraphModule, role: Role, settings: Settings) -> list[Node | Native]:
    divider, cuts = _Divider(graph, settings), _cuts(graph) if role is Role.BACKWARD else ()
    for node in graph.graph.nodes:
        if node in cuts:
            divider.close()
        if node.op != "output":
            divider.add(node)
    divider.close()
    context = torch._guards.TracingContext.try_get()
    metadata: Any = context and context.fw_metadata
    outputs: Any = graph.graph.output_node().args[0]
    seen = outputs[: metadata.num_forward] if role is Role.FORWARD else outputs
    frozen = _frozen(graph, metadata) if settings.freezing and role is Role.INFERENCE else set()
    return list(_needed(graph, divider.steps, seen, frozen, settings))[::-1]


def _needed(
    graph: GraphModule,
    steps: list[Node | Segment],
    seen: Sequence[Any],
    frozen: set[Node],
    settings: Settings,
) -> Iterator[Node | Native]:
    """The live steps, last first. Tensors that PyTorch or the caller sees keep eager's strides."""
    needed = set(graph.graph.output_node().all_input_nodes)
    exact = {x for x in seen if isinstance(x, Node)}
    for step in reversed(steps):
        if isinstance(step, Node):
            if step in needed or step.is_impure():
                needed.update(step.all_input_nodes)
                exact.update(step.all_input_nodes)
                yield step
        elif (results := [node for node in step.members if node in needed]) or step.writes:
            native = Native(step, results, exact, frozen, settings.rules)
            needed.update(native.inputs)
            yield native
