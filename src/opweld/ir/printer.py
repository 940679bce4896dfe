"""The text form of modules, and of operations in error messages."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from opweld.dtypes import DType
from opweld.ir.graph import Block, Module, Operation, Value
from opweld.ir.sizes import Size, Symbol, Symbolic, substitute
from opweld.ir.types import TensorType

_LONGEST_LITERAL = 16


def _quoted(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z_][\w.]*", name, re.ASCII) else json.dumps(name)


class _Printer:
    """Numbers values and fresh symbols as they appear, so that equal modules print alike."""

    def __init__(self) -> None:
        self.names: dict[Value, str] = {}
        self.taken: Counter[str] = Counter()
        self.symbols: dict[Symbol, Size] = {}

    def value(self, value: Value) -> str:
        if value not in self.names:
            repeats = self.taken[value.name]
            self.taken[value.name] += 1
            suffix = f"#{repeats}" if repeats else ""
            self.names[value] = f"%{_quoted(value.name)}{suffix}" if value.name else f"%{repeats}"
        return self.names[value]

    def declare(self, symbols: Iterable[Symbol]) -> None:
        for symbol in symbols:
            if symbol.serial:
                serial = len(self.symbols) + 1
                self.symbols[symbol] = Symbol(symbol.name, signed=symbol.signed, serial=serial)

    def typed(self, values: Iterable[Value]) -> str:
        return ", ".join(
            f"{self.value(v)}: {TensorType(v.dtype, substitute(v.shape, self.symbols))}"
            for v in values
        )

    def attribute(self, value: object) -> str:
        if isinstance(value, tuple):
            return f"[{','.join(map(self.attribute, value))}]"
        if isinstance(value, Symbolic):
            return str(substitute(value, self.symbols))
        if isinstance(value, np.ndarray):
            type = TensorType(DType.of(value.dtype), value.shape)
            items = " ".join(map(str, value.flat)) if value.size <= _LONGEST_LITERAL else "..."
            return f"{type}<{items}>"
        return json.dumps(value) if isinstance(value, str) else repr(value)

    def call(self, op: Operation, operands: str) -> str:
        attributes = [f"{name}={self.attribute(value)}" for name, value in op.attributes.items()]
        return f"{op.name}({', '.join(filter(None, [operands, *attributes]))})"

    def block(self, block: Block, title: str, indent: str) -> Iterator[str]:
        self.declare(block.defines)
        yield f"{indent}{title}({self.typed(block.arguments)}) {{"
        for op in block:
            yield from self.operation(op, indent + "  ")
        yield indent + "}"

    def operation(self, op: Operation, indent: str) -> Iterator[str]:
        self.declare(op.defines)
        results = f"{self.typed(op.results)} = " if op.results else ""
        call = self.call(op, ", ".join(map(self.value, op.operands)))
        defines = f" defines {self.attribute(op.defines)}" if op.defines else ""
        yield indent + results + call + defines
        for block in op.blocks:
            yield from self.block(block, "region", indent + "  ")


def format_module(module: Module) -> str:
    outputs = ", ".join(map(_quoted, module.output_names))
    return "\n".join(_Printer().block(module.body, "module", "")) + f" -> {outputs}\n"


def describe(op: Operation) -> str:
    """The operation, its operands' types, and where it came from, as indented lines."""
    printer = _Printer()
    results = ", ".join(map(printer.value, op.results))
    lines = [(f"{results} = " if results else "") + printer.call(op, printer.typed(op.operands))]
    if op.location.nodes:
        lines.append(f"from {op.location}")
    return "".join(f"\n    {line}" for line in lines)


def explain(op: Operation, problem: str) -> str:
    return f"{op.name}: {problem}{describe(op)}"
