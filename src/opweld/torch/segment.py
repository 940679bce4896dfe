"""A run of consecutive nodes in an ATen graph, which becomes one native program."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from opweld import opset
from opweld.dtypes import boolean, f64, i64, u8
from opweld.errors import Error
from opweld.formats.aten.sizes import expression
from opweld.formats.aten.table import need, tensor
from opweld.formats.aten.translator import Translator, checked_dtype, example_of, has_new_sizes
from opweld.ir import Builder, Symbol, Value
from opweld.opset.folding import FoldingBuilder
from opweld.torch.memory import graphs_in

aten = torch.ops.aten
_KEYS_PER_NODE = 2


class Boundary(Exception):
    """A node needs something that PyTorch can give only after this segment has run."""


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    target = node.target
    return isinstance(target, torch._ops.OpOverload) and (
        target.is_view or target is aten._unsafe_view.default
    )


def _is_read_by_address(node: Node) -> bool:
    """Eager's `*_scatter` copies its input's whole storage, where `as_strided` may then read."""

    def keeps_memory(each: Node) -> bool:
        return is_view(each) or "_scatter" in str(each.target)

    def is_read(each: Node) -> bool:
        users = (user for user in each.users if user.all_input_nodes[0] is each)
        return any("as_strided" in str(u.target) or (keeps_memory(u) and is_read(u)) for u in users)

    if "_scatter" not in str(node.target) or not is_read(node):
        return False
    origin = node
    while keeps_memory(origin):
        origin = origin.all_input_nodes[0]
    x = example_of(node)
    is_whole = expression(x.untyped_storage().nbytes()) == expression(x.numel() * x.itemsize)
    return origin.op == "placeholder" or not is_whole


class Segment(Translator):
    """Translates nodes until it is closed. A value from outside becomes an input on first use."""

    def __init__(self, graph: GraphModule, sources: dict[Any, Node]) -> None:
        super().__init__()
        self._graph, self._sources = graph, sources
        self.members: dict[Node, None] = {}
        self.waiting: list[Node] = []  # PyTorch's nodes that depend on the members
        self._later: set[Node] = set()
        self.inputs: dict[Value, Node] = {}
        self.scalars: dict[Value, Symbol] = {}  # inputs that hold a size which may be negative
        self.writes: dict[Node, tuple[Value, Value]] = {}  # for an input, its old and new values
        self.keys: Value | None = None
        self._keys_used = 0

    def precedes(self, node: Node) -> bool:
        """Whether a node must wait until this segment has run."""
        return any(
            x in self.members or x in self._later or x in self.writes for x in node.all_input_nodes
        )

    def note(self, node: Node) -> None:
        if self.precedes(node):
            self._later.add(node)

    def add(self, node: Node) -> None:
        if node.target is aten.copy_.default:
            self._write(node)
        else:
            need(not _is_read_by_address(node), "as_strided may read around its result")
            self.values[node] = self.translate(node)
            self.members[node] = None

    def _write(self, node: Node) -> None:
        destination, source = node.args[:2]
        assert isinstance(destination, Node) and isinstance(source, Node)
        need(
            destination.op == "placeholder" and destination not in self.writes,
            "it writes to a view",
        )
        old, new = self.value(destination), self.value(source)
        with FoldingBuilder(self.block):
            new = opset.broadcast_to(tensor(new, old.dtype), shape=old.shape)
        self.writes[destination] = old, new
        node.replace_all_uses_with(destination)

    def fetch(self, node: Node) -> Any:
        if is_view(node) and not has_new_sizes(node):
            try:
                return self.translate(node)
            except Error:
                pass  # PyTorch can take the view, and it is then an input
        if node in self._later:
            raise Boundary
        example = example_of(node)
        if isinstance(example, torch.Tensor):
            value = self.add_input(node.name, checked_dtype(example), example.shape)
        else:
            need(isinstance(example, torch.SymFloat | torch.SymBool), f"it takes {node.name}")
            value = self.add_input(
                node.name, f64 if isinstance(example, torch.SymFloat) else boolean, ()
            )
        self.inputs[value] = node
        return value

    def fetch_size(self, expr: Any) -> None:
        if not (node := self._sources.get(expr)):
            return
        if node in self._later or node in self.members:
            raise Boundary
        example = example_of(node)
        if isinstance(example, torch.Tensor):
            self.value(node)
        elif example.node.shape_env.bound_sympy(expr).lower >= 0:
            # Pass the size as an axis of an empty tensor, which needs no memory.
            self.inputs[self.add_input(node.name, u8, (example, 0))] = node
        else:
            value = self.add_input(node.name, i64, ())
            self.inputs[value] = node
            self.sizes.known[expr] = self.scalars[value] = symbol = Symbol(node.name, signed=True)
            Builder(self.block, self.block.first).create(opset.read_size, [value], defines=[symbol])

    def next_key(self) -> Value:
        need(not self.loop_depth, "it draws random numbers in a loop")
        if self.keys is None:
            graphs = (each.graph for each in graphs_in(self._graph))
            tags = (getattr(node.target, "tags", ()) for each in graphs for node in each.nodes)
            count = sum(torch.Tag.nondeterministic_seeded in each for each in tags)
            self.keys = self.add_input("random keys", i64, (_KEYS_PER_NODE * count,))
        self._keys_used += 1
        return opset.reshape(
            opset.narrow(self.keys, axis=0, start=self._keys_used - 1, count=1), shape=()
        )
