"""Translating the nodes of an FX graph, one at a time, into a block."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule, Node

from opweld import opset
from opweld.dtypes import DType
from opweld.errors import Error, Unsupported
from opweld.formats.aten import scalars
from opweld.formats.aten.sizes import Sizes, expression
from opweld.formats.aten.table import Out, dtype_of, filled, need, tensor, translation_of
from opweld.ir import Block, Location, Size, TensorType, Value, current_builder
from opweld.ir.sizes import product, symbols_in
from opweld.opset.folding import FoldingBuilder
from opweld.runtime.interop.tensors import as_array


def example_of(node: Node) -> Any:
    """What the node gave when it was traced."""
    if node.op == "get_attr":
        return operator.attrgetter(str(node.target))(node.graph.owning_module)
    return node.meta.get("val")


def checked_dtype(example: Any) -> DType:
    need(example.device.type == "cpu", f"it has a tensor on the device {example.device}")
    need(
        example.layout is torch.strided and not example.is_nested, "it has a tensor without strides"
    )
    need(not example.is_neg(), "it has a lazily negated tensor")
    return dtype_of(example.dtype)


class Translator:
    """Subclasses say where values from outside the block come from."""

    def __init__(self) -> None:
        self.block = Block()
        self.values: dict[Node, Any] = {}
        self.sizes = Sizes(self.fetch_size)
        self.loop_depth = 0
        self._nested: tuple[torch.fx.Graph, ...] = ()  # the graphs that are being inlined

    def fetch(self, node: Node) -> Any:
        """The value of a node that has not been translated."""
        raise NotImplementedError

    def fetch_size(self, expr: Any) -> None:
        """Make `sizes` know an expression, if that is possible."""

    def next_key(self) -> Value:
        raise Unsupported("it needs random numbers")

    def assume(self, margin: Size, reason: str) -> None:
        """Tracing took `margin >= 0` for granted. Under `torch.compile`, Dynamo sees to that."""

    def add_input(self, name: str, dtype: DType, sizes: Sequence[Any]) -> Value:
        shape, symbols = self.sizes.declare(sizes)
        value = Value(TensorType(dtype, shape), self.block, name)
        self.block.arguments += (value,)
        self.block.defines += tuple(symbols)
        return value

    def value(self, node: Node) -> Any:
        if node not in self.values:
            example = example_of(node)
            if isinstance(example, torch.SymInt):
                return self.sizes.size(expression(example))
            if isinstance(example, GraphModule | int | float):
                return example
            self.values[node] = self.fetch(node)
        return self.values[node]

    def number(self, x: Any) -> Any:
        """A Python number, worked out from its operands.

        Its traced expression will not do for an assertion: that takes the assertion to be true.
        """
        if not isinstance(x, Node):
            return x
        if x in self.values or x.target not in scalars.FUNCTIONS:
            return self.value(x)
        return scalars.apply(x.target, *map(self.number, x.args))

    def step(self, node: Node) -> None:
        """Translate any call, be it on tensors or on Python numbers."""
        example = example_of(node)
        if node.target in scalars.FUNCTIONS:
            with self._building(node):
                if not isinstance(example, torch.SymInt):
                    self.values[node] = self.number(node)
                elif not self.sizes.is_known(expression(example)):
                    self.sizes.known[expression(example)] = self.number(node)
        elif translation_of(node.target) or not isinstance(example, torch.SymInt | int):
            self.values[node] = self.translate(node)

    def _building(self, node: Node) -> FoldingBuilder:
        builder = current_builder() if node.graph in self._nested else FoldingBuilder(self.block)
        return FoldingBuilder(builder.block, builder.before, Location((node.name,)))

    def translate(self, node: Node) -> Any:
        """Raises an `Error` for what it cannot translate, and may leave dead operations behind."""
        if node.target is operator.getitem:
            source, place = node.args
            assert isinstance(source, Node)
            return self.value(source)[place]
        translation = translation_of(node.target)
        if translation is None:
            raise Unsupported("there is no translation for it")
        example = example_of(node)
        examples = list(example) if isinstance(example, Sequence) else [example]
        dtypes = [checked_dtype(x) if isinstance(x, torch.Tensor) else None for x in examples]
        arguments: Any = torch.fx.map_arg((node.args, node.kwargs), self.value)
        try:
            bound = translation.bind([Out(node, self), *arguments[0]], arguments[1])
        except Error:
            raise Unsupported("there is no translation for these arguments") from None
        with self._building(node):
            if (
                len(examples) == 1
                and dtypes[0]
                and _is_empty(examples[0])
                and not has_new_sizes(node)
            ):
                results = [None]
            else:
                results = translation.function(*bound.args, **bound.kwargs)
                results = results if isinstance(example, Sequence) else [results]
            results = list(map(partial(self._conformed, node), results, examples, dtypes))
        for user in node.users:
            missing = user.target is operator.getitem and results[user.args[1]] is None  # type: ignore[index]
            need(not (missing and user.users and example_of(user) is not None), "it lacks a result")
        return results if isinstance(example, Sequence) else results[0]

    def _conformed(self, node: Node, result: Any, example: Any, dtype: DType | None) -> Any:
        if isinstance(example, torch.SymInt):
            self.sizes.learn([example], (result,))
        if result is not None and dtype:
            self.sizes.learn(example.shape, result.shape)
        if dtype and _is_empty(example):
            return filled(self.sizes.shape(example.shape), 0, dtype)
        if result is None or dtype is None:
            return None if example is None else result
        result, shape = tensor(result, dtype), self.sizes.shape(example.shape)
        if result.shape == shape:
            return result
        # A size that depends on data, and that the model asserts the value of, must not stretch.
        is_whole = product(result.shape) == product(shape) or _counts_elements(node)
        fitting = opset.reshape if is_whole else opset.broadcast_to
        return fitting(result, shape=shape)

    def inline(self, module: GraphModule, arguments: Sequence[Any]) -> list[Any]:
        """The results of a graph inside an operator, built at the current insertion point."""
        outer, sizes, given = dict(self.values), dict(self.sizes.known), iter(arguments)
        self._nested += (module.graph,)
        try:
            for node in module.graph.nodes:
                if node.op == "placeholder":
                    self.values[node] = next(given)
                elif node.op == "call_function":
                    self.step(node)
                elif node.op == "get_attr" and isinstance(example_of(node), torch.Tensor):
                    self.values[node] = constant_of(example_of(node))
            results = torch.fx.map_arg(module.graph.output_node().args[0], self.value)
            return list(results) if isinstance(results, Sequence) else [results]
        finally:
            self._nested = self._nested[:-1]
            inner = {symbol for op in current_builder().block for symbol in op.defines}
            for expr in self.sizes.known.keys() - sizes.keys():
                if inner.intersection(symbols_in(self.sizes.known[expr])):
                    del self.sizes.known[expr]
            self.values = {
                n: v for n, v in self.values.items() if n in outer or n.graph is not module.graph
            }


def _is_empty(example: torch.Tensor) -> bool:
    return any(expression(size) == 0 for size in example.shape)


def _counts_elements(node: Node) -> bool:
    return torch.Tag.dynamic_output_shape in getattr(node.target, "tags", ())


def has_new_sizes(node: Node) -> bool:
    """Whether a size of its result depends on data."""
    return bool(node.meta.get("unbacked_bindings"))


def constant_of(stored: torch.Tensor) -> Value:
    checked_dtype(stored)
    with torch._subclasses.fake_tensor.unset_fake_temporarily():
        return opset.constant(value=as_array(stored, "a constant"))
