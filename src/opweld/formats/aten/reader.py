"""`.pt2` files, which `torch.export.save` writes.

Tracing takes each size that varies to be 2 or more, but PyTorch's module accepts 0 and 1. The
program asserts whatever it owes to that. A call that breaks such an assumption gets a variant,
which is traced for its own sizes.
"""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from opweld import opset
from opweld.dtypes import i64
from opweld.errors import Error, Unsupported, reading_file
from opweld.formats.aten import guards
from opweld.formats.aten.retracing import pin, retraced
from opweld.formats.aten.signature import Inputs
from opweld.formats.aten.table import need, tensor
from opweld.formats.aten.translator import Translator, constant_of, example_of
from opweld.formats.common.imported import Imported
from opweld.ir import Builder, Module, Size, Symbol, Value, yield_
from opweld.ir.sizes import at_most, symbols_in
from opweld.opset.assertions import ensure
from opweld.opset.folding import FoldingBuilder
from opweld.passes.portable.simplify import remove_dead_code
from opweld.runtime.specialisation import ANSWER, Fault, Specialisation


class _Reader(Translator):
    def __init__(self, program: Any) -> None:
        super().__init__()
        with FoldingBuilder(self.block):
            self.inputs = Inputs(program, self.block, self.sizes)
        self._input_symbols = set[Symbol](symbols_in(list(self.inputs.sizes.values())))
        self._input_checks = list(self.block)
        self.assumptions: dict[Size, str] = {}  # those that the inputs' sizes decide

    def fetch(self, node: Node) -> Any:
        if node.op != "get_attr":
            raise Unsupported(f'it needs the value of "{node.name}"')
        with Builder(self.block, self.block.first):
            return constant_of(example_of(node))

    def assume(self, margin: Size, reason: str) -> None:
        words = f"these sizes need a trace of their own, as this one assumes that {reason}"
        if not self._input_symbols.issuperset(symbols_in(margin)):
            ensure(margin, words)
        elif not at_most(0, margin):
            self.assumptions.setdefault(margin, words)

    def assume_guard(self, guard: str) -> None:
        with FoldingBuilder(self.block):
            names = {str(expr): size for expr, size in self.sizes.known.items()}
            self.assume(guards.holds(guard, names) - 1, guard)

    def graph(self, program: Any, file: str) -> list[Value]:
        refusals, stored = dict[str, str](), program.state_dict | program.constants
        specs = {spec.arg.name: spec for spec in program.graph_signature.input_specs}
        failed: set[Node] = set()
        for node in program.graph.nodes:
            example = example_of(node)
            if node.op == "placeholder" and isinstance(example, torch.Tensor):
                with FoldingBuilder(self.block):
                    self.values[node] = (
                        opset.reshape(
                            self.inputs.values[node.name], shape=self.sizes.shape(example.shape)
                        )
                        if specs[node.name].kind is InputKind.USER_INPUT
                        else constant_of(stored[specs[node.name].target])
                    )
            elif failed.intersection(node.all_input_nodes):
                failed.add(node)
            elif node.op == "call_function":
                try:
                    self.step(node)
                except Error as error:
                    failed.add(node)
                    refusals.setdefault(str(node.target), str(error).partition("\n")[0])
        if refusals:
            listed = "".join(f"\n    {name}: {why}" for name, why in refusals.items())
            raise Unsupported(f"{file} has operators that opweld cannot run:{listed}")
        results = [x for x in program.graph.output_node().args[0] if x is not None]
        need(
            all(isinstance(x, Node) and isinstance(example_of(x), torch.Tensor) for x in results),
            "an output is not a tensor",
        )
        return [self.value(x) for x in results]

    def module(self, results: list[Value]) -> Module:
        Builder(self.block).create(yield_, results)
        checks = self._input_checks
        with Builder(self.block, checks[-1].next if checks else self.block.first):
            for margin, words in self.assumptions.items():
                ensure(margin, words)
        return Module(self.block, tuple(f"output_{i}" for i in range(len(results))))

    def probe(self) -> Module:
        """It gives 1 and the inputs' sizes if they break an assumption, and otherwise zeros."""
        checks = set(self._input_checks)
        for op in reversed([op for op in self.block if op not in checks]):
            op.erase()
        sizes = [size for shape in self.inputs.sizes.values() for size in shape]
        with Builder(self.block) as builder:
            worst = opset.reduce_min(opset.tensor_of([0, *self.assumptions]), axes=(0,))
            answer = opset.tensor_of([1, *sizes]) * tensor(opset.less(worst, 0), i64)
            builder.create(yield_, [answer])
        remove_dead_code(module := Module(self.block, (ANSWER,)))
        return module


@contextmanager
def _in_pytorch(path: Path) -> Iterator[None]:
    try:
        with reading_file(path):
            yield
    except Error:
        raise
    except Exception as error:  # PyTorch raises many kinds
        raise Error(f"PyTorch cannot load {path.name}: {error}") from None


def read(path: Path, specialisation: Specialisation, *_: object) -> Imported:
    with _in_pytorch(path):
        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise Error(f"{path.name} is not a torch.export archive, or is cut short")
        program = torch.export.load(path)
        for answer in specialisation.answers:
            if not isinstance(answer, Fault) and answer[0]:
                pin(program, map(int, answer[1:]))
        reader = _Reader(program)
        program, added_guards = retraced(program)
    for spec in program.graph_signature.output_specs:
        need(
            spec.kind is OutputKind.USER_OUTPUT,
            f'the model changes "{spec.target}"; export it in eval mode',
        )
    for guard in added_guards:
        reader.assume_guard(guard)
    results = reader.graph(program, path.name)
    # A call that the first program refused.
    if specialisation.ranks is not None and not specialisation.answers:
        return Imported(reader.probe(), needed_value="the sizes of its inputs")
    return Imported(reader.module(results), assumes_sizes=bool(reader.assumptions))
