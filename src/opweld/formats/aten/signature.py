"""The inputs of an exported program, and all that it demands of their sizes."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.export.graph_signature import InputKind
from torch.fx import Node
from torch.utils import _pytree as pytree

from opweld import opset
from opweld.dtypes import i64
from opweld.formats.aten import guards
from opweld.formats.aten.sizes import Sizes, expression, linear_form
from opweld.formats.aten.table import Scalar, need
from opweld.formats.aten.translator import checked_dtype, example_of
from opweld.ir import Block, Size, Symbol, TensorType, Value, current_builder
from opweld.ir.sizes import least
from opweld.opset.assertions import ensure

_UNBOUNDED = 1 << 60


def given(program: Any) -> list[Node]:
    """The placeholders of the arguments of `forward`."""
    pairs = zip(
        program.graph.find_nodes(op="placeholder"),
        program.graph_signature.input_specs,
        strict=True,
    )
    return [node for node, spec in pairs if spec.kind is InputKind.USER_INPUT]


def traced_sizes(example: Any) -> Sequence[Any]:
    """A tensor's sizes, or an integer that may vary. A constant has none."""
    if isinstance(example, torch.Tensor):
        return example.shape
    return [example] if isinstance(example, torch.SymInt) else []


class Inputs:
    """Declares them as the block's arguments, and builds the checks that PyTorch's module makes."""

    def __init__(self, program: Any, block: Block, sizes: Sizes) -> None:
        self._block, self._sizes = block, sizes
        self.values: dict[str, Value] = {}
        self.sizes: dict[str, Sequence[Size]] = {}  # as each input has them
        self._places: list[tuple[Any, Size, str]] = []  # expression, size, and how an error starts
        nodes = given(program)
        for node in nodes:
            self._declare(node.name, example_of(node))
        self._relate()
        self._check_ranges(program.range_constraints)
        sources = dict(self._sources(program, nodes))
        for guard in dict.fromkeys(program._guards_code):
            words = f"the model was exported only for inputs with {guard}"
            ensure(guards.holds(guard, sources) - 1, words)

    def _declare(self, name: str, example: Any) -> None:
        if isinstance(example, torch.Tensor):
            shape = tuple(map(self._axis, example.shape))
            value = Value(TensorType(checked_dtype(example), shape), self._block, name)
            places = [f'input "{name}": the size {{}} on axis {axis}' for axis in range(len(shape))]
        elif isinstance(example, torch.SymInt):
            value, places = Value(TensorType(i64, ()), self._block, name), [f'input "{name}": {{}}']
            shape = (symbol := Symbol.fresh(signed=True),)
            current_builder().create(opset.read_size, [value], defines=[symbol])
            self._name(expression(example), symbol)
        else:
            return
        self._block.arguments += (value,)
        self.values[name], self.sizes[name] = value, shape
        self._places += zip(map(expression, traced_sizes(example)), shape, places, strict=True)

    def _axis(self, size: Any) -> Size:
        if isinstance(expr := expression(size), int):
            return expr
        if isinstance(known := self._sizes.known.get(expr), Symbol) and not known.signed:
            return known
        self._block.defines += (symbol := self._sizes.new_symbol(size),)
        self._name(expr, symbol)
        return symbol

    def _name(self, expr: Any, size: Size) -> None:
        if not isinstance(expr, int) and expr.is_Symbol:
            self._sizes.known.setdefault(expr, size)

    def _relate(self) -> None:
        """A size such as 2*n + 1 gives n its value if no other does, and must have that form."""
        for expr, size, _ in self._places:
            if not self._sizes.is_known(expr) and (form := linear_form(expr)):
                scale, root, offset = form
                self._name(root, (size - offset) // scale)
        for expr, size, place in self._places:
            need(self._sizes.is_known(expr), f"no input settles the size {expr}")
            wanted = self._sizes.size(expr)
            words = f"{place} does not have the form {expr}, as {{}} would"
            ensure(least(size - wanted, wanted - size), words, size, wanted)

    def _check_ranges(self, ranges: dict[Any, Any]) -> None:
        """PyTorch writes a least size of 2 for one that may be 0 or 1."""
        for expr, size, place in self._places:
            if limits := ranges.get(expr):
                low, high = int(max(limits.lower, 0)), int(min(limits.upper, _UNBOUNDED))
                low = low if low > 2 else 0
                if high < _UNBOUNDED:
                    words = f"{place} is not from {low} to {high}"
                    ensure(least(size - low, high - size), words, size)
                elif low:
                    ensure(size - low, f"{place} is under {low}", size)

    def _sources(self, program: Any, nodes: list[Node]) -> Iterator[tuple[str, Scalar]]:
        for node, spellings in zip(nodes, _spellings(program), strict=True):
            example, sizes = example_of(node), self.sizes.get(node.name, ())
            for text in spellings:
                if isinstance(example, torch.Tensor):
                    yield from ((f"{text}.size()[{axis}]", n) for axis, n in enumerate(sizes))
                elif sizes or isinstance(example, int | float):
                    yield text, sizes[0] if sizes else example


def _spellings(program: Any) -> Iterator[list[str]]:
    """For each argument, what a guard may call it."""
    spec = program.call_spec.in_spec
    names = program.module_call_graph[0].signature.forward_arg_names or ()
    tree = pytree.tree_unflatten(range(spec.num_leaves), spec)
    paths = {place: path for path, place in pytree.tree_leaves_with_path(tree)}
    for place in range(spec.num_leaves):
        _, key, *inner = paths[place]
        heads = []
        if isinstance(key, pytree.MappingKey):
            heads = [f"[{key.key!r}]"]
        elif isinstance(key, pytree.SequenceKey) and key.idx < len(names):
            stem, _, number = (name := names[key.idx]).rpartition("_")
            heads = [f"[{name!r}]"]
            if number.isdigit() and stem not in names:  # one of *args
                heads.append(f"[{stem!r}][{number}]")
        tail = pytree.keystr(tuple(inner))
        yield [f"L['flat_args'][{place}]", *(f"L{head}{tail}" for head in heads)]
