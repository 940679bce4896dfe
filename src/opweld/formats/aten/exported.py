"""`.pt2` files, which `torch.export.save` writes."""

import zipfile
from pathlib import Path
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from opweld.errors import Error, Unsupported
from opweld.formats.aten.sizes import expression
from opweld.formats.aten.table import decompositions, need
from opweld.formats.aten.translator import (
    Translator,
    checked_dtype,
    constant_of,
    example_of,
)
from opweld.formats.imported import Imported
from opweld.ir import Builder, Module, Value, yield_
from opweld.opset.views import bounded

_UNBOUNDED = 1 << 60


class _Reader(Translator):
    def fetch(self, node: Node) -> Any:
        example = example_of(node)
        if node.op != "get_attr":
            raise Unsupported(f'it needs the value of "{node.name}"')
        with Builder(self.block, self.block.first):
            return constant_of(example)

    def declare(self, node: Node, ranges: dict[Any, Any]) -> Value:
        """An input, held to the ranges that the export assumed. Sizes under 2 need no export."""
        example = example_of(node)
        value = self.add_input(node.name, checked_dtype(example), example.shape)
        for axis, size in enumerate(example.shape):
            if limits := ranges.get(expression(size)):
                least, most = int(limits.lower), int(min(limits.upper, _UNBOUNDED))
                if least > 2 or most < _UNBOUNDED:
                    value = bounded(value, axis=axis, least=least if least > 2 else 0, most=most)
        return value


def _makes_tensors(node: Node) -> bool:
    return node.op == "call_function" and isinstance(example_of(node), torch.Tensor | list | tuple)


def _opened(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise Error(f"{path.name} is not a torch.export archive, or is cut short")
        return torch.export.load(path).run_decompositions(decompositions())
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    except Error:
        raise
    except Exception as error:  # PyTorch raises many kinds
        raise Error(f"PyTorch cannot load {path.name}: {error}") from None


def read(path: Path, *_: object) -> Imported:
    program, reader, refusals = _opened(path), _Reader(), dict[str, str]()
    signature, stored = program.graph_signature, program.state_dict | program.constants
    for spec in signature.output_specs:
        need(
            spec.kind is OutputKind.USER_OUTPUT,
            f'the model changes "{spec.target}"; export it in eval mode',
        )
    specs = {spec.arg.name: spec for spec in signature.input_specs}
    for node in program.graph.nodes:
        example = example_of(node)
        if node.op == "placeholder" and isinstance(example, torch.Tensor):
            with Builder(reader.block):
                is_given = specs[node.name].kind is InputKind.USER_INPUT
                reader.values[node] = (
                    reader.declare(node, program.range_constraints)
                    if is_given
                    else constant_of(stored[specs[node.name].target])
                )
        elif _makes_tensors(node) and all(
            each in reader.values for each in filter(_makes_tensors, node.all_input_nodes)
        ):
            try:
                reader.values[node] = reader.translate(node)
            except Error as error:
                refusals.setdefault(str(node.target), str(error).partition("\n")[0])
    if refusals:
        listed = "".join(f"\n    {name}: {why}" for name, why in refusals.items())
        raise Unsupported(f"{path.name} has operators that opweld cannot run:{listed}")
    results = [x for x in program.graph.output_node().args[0] if x is not None]
    need(
        all(isinstance(x, Node) and isinstance(example_of(x), torch.Tensor) for x in results),
        "an output is not a tensor",
    )
    Builder(reader.block).create(yield_, [reader.value(x) for x in results])
    return Imported(Module(reader.block, tuple(f"output_{i}" for i in range(len(results)))))
