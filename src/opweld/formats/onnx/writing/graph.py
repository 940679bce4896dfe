"""Collecting ONNX nodes: their names, their constants, and sizes as tensors."""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx

from opweld.dtypes import Array
from opweld.formats.onnx.nodes import all_nodes
from opweld.ir import Block, Size, Value
from opweld.ir.sizes import Call, Symbolic, at_most, products

Input = Value | str | None


class GraphWriter:
    """Nodes are written freely. `without_dead_nodes` later drops those that nothing uses."""

    def __init__(self, opset: int, reserved: Iterable[str]) -> None:
        self.opset = opset
        self.nodes: list[onnx.NodeProto] = []
        self.names: dict[Value, str] = {}
        self.arrays: dict[str, Array] = {}  # the outermost graph's initializers
        self.hint = ""  # what to call the next node's output
        self._taken = Counter(reserved)
        self._array_names: dict[object, str] = {}
        self._sizes: ChainMap[Size, str] = ChainMap()
        self._sources: ChainMap[Size, Callable[[], str]] = ChainMap()

    def fresh(self, wish: str) -> str:
        name = wish
        while self._taken[name]:
            name = f"{wish}_{self._taken[wish]}"
            self._taken[wish] += 1
        self._taken[name] += 1
        return name

    def name(self, x: Input) -> str:
        return self.names[x] if isinstance(x, Value) else x or ""

    def nodes_with(self, count: int, op_type: str, *inputs: Input, **attributes: Any) -> list[str]:
        outputs = [self.fresh(self.hint or op_type) for _ in range(count)]
        node = onnx.helper.make_node(op_type, list(map(self.name, inputs)), outputs, **attributes)
        node.name = outputs[0]
        self.nodes.append(node)
        return outputs

    def node(self, op_type: str, *inputs: Input, **attributes: Any) -> str:
        return self.nodes_with(1, op_type, *inputs, **attributes)[0]

    def array(self, array: Array, wish: str = "") -> str:
        key = (array.dtype, array.shape, array.tobytes()) if array.size <= 1024 else id(array)
        if key not in self._array_names:
            self._array_names[key] = name = self.fresh(wish or "constant")
            self.arrays[name] = array
        return self._array_names[key]

    def integers(self, sizes: Sequence[Size]) -> str:
        """A one-dimensional int64 tensor."""
        if all(isinstance(size, int) for size in sizes):
            return self.array(np.array(sizes, np.int64))
        pieces = list(map(self._size, sizes))
        return pieces[0] if len(pieces) == 1 else self.node("Concat", *pieces, axis=0)

    def scalar(self, size: Size) -> str:
        if isinstance(size, int):
            return self.array(np.array(size, np.int64))
        return self.node("Squeeze", self._size(size))

    def provide(self, size: Size, source: Callable[[], str]) -> None:
        """Say how to get a size as a tensor of one element, should anything need it."""
        if size not in self._sources:
            self._sources[size] = source

    def define(self, value: Value, name: str) -> None:
        self.names[value] = name
        for axis, size in enumerate(value.shape):
            if isinstance(size, Symbolic):
                self.provide(size, partial(self.node, "Shape", name, start=axis, end=axis + 1))

    def _size(self, size: Size) -> str:
        if isinstance(size, int):
            return self.integers([size])
        if size not in self._sizes:
            source = self._sources.get(size)
            self._sizes[size] = source() if source else self.compute(size)
        return self._sizes[size]

    def compute(self, size: Size) -> str:
        """From its parts, even if a tensor has that size."""
        if isinstance(size, Call):
            return self._call(size)
        return self._chain(
            "Add", (self._chain("Mul", map(self._size, each)) for each in products(size))
        )

    def _chain(self, op_type: str, names: Iterable[str]) -> str:
        return reduce(lambda a, b: self.node(op_type, a, b), names)

    def _call(self, size: Call) -> str:
        parts, one = list(map(self._size, size.arguments)), self.integers([1])
        if size.function == "broadcast":
            return reduce(lambda a, b: self.node("Where", self.node("Equal", a, one), b, a), parts)
        if size.function != "div":
            return self.node(size.function.title(), *parts)
        a, b = parts
        b = b if at_most(1, size.arguments[1]) else self.node("Max", b, one)
        a = a if at_most(0, size.arguments[0]) else self.node("Sub", a, self.node("Mod", a, b))
        return self.node("Div", a, b)  # which rounds toward zero

    @contextmanager
    def subgraph(self) -> Iterator[list[onnx.NodeProto]]:
        outer = self.nodes, self._sizes, self._sources, self.hint
        self.nodes, self._sizes, self._sources = (
            [],
            self._sizes.new_child(),
            self._sources.new_child(),
        )
        yield self.nodes
        self.nodes, self._sizes, self._sources, self.hint = outer

    def outputs(self, block: Block, names: Sequence[str]) -> None:
        """Make what the block yields come out under these names."""
        made_here = {name for node in self.nodes for name in node.output}
        renamed: dict[str, str] = {}
        for value, name in zip(block.yielded, names, strict=True):
            own = self.names[value]
            if own in made_here and own not in renamed:
                renamed[own] = name
            elif own != name:
                self.nodes.append(onnx.helper.make_node("Identity", [own], [name], name))
        for node in all_nodes(self.nodes):
            for tensors in (node.input, node.output):
                if not renamed.keys().isdisjoint(tensors):
                    tensors[:] = [renamed.get(name, name) for name in tensors]
