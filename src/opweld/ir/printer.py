"""The text form of modules, and of operations in error messages. docs/text-form.md specifies it."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from opweld.dtypes import Array, DType
from opweld.ir.context import spelling_of
from opweld.ir.lazy import LazyArray
from opweld.ir.sizes import Size, Symbol, Symbolic, substitute
from opweld.ir.types import TensorType

if TYPE_CHECKING:
    from opweld.ir.graph import Block, Module, Operation, Value

VERSION = 1
_LONGEST_LITERAL = 16


def _quoted(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z_][\w.]*", name, re.ASCII) else json.dumps(name)


def _element(x: Any) -> str:
    """Short, if that reads back as the same number."""
    if not DType.of(x.dtype).is_float:
        return str(int(x))
    short = float(str(x))
    return repr(short if x.dtype.type(short) == x else float(x))


class _Printer:
    """Numbers values and fresh symbols as they appear, so that equal modules print alike."""

    def __init__(self, locations: bool = False) -> None:
        self.locations = locations
        self.names: dict[Value, str] = {}
        self.taken: Counter[str] = Counter()
        self.symbols: dict[Symbol, Size] = {}
        self.references: dict[int, tuple[str, Array | LazyArray]] = {}

    def value(self, value: Value) -> str:
        if value not in self.names:
            repeats = self.taken[value.name]
            self.taken[value.name] += 1
            suffix = f"#{repeats}" if repeats else ""
            self.names[value] = f"%{_quoted(value.name)}{suffix}" if value.name else f"%{repeats}"
        return self.names[value]

    def declare(self, symbols: tuple[Symbol, ...]) -> str:
        for symbol in symbols:
            if symbol.serial and symbol not in self.symbols:
                serial = len(self.symbols) + 1
                self.symbols[symbol] = Symbol(symbol.name, signed=symbol.signed, serial=serial)
        return f" defines {self.attribute(symbols)}" if symbols else ""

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
        if isinstance(value, np.ndarray | LazyArray):
            return f"{TensorType(DType.of(value.dtype), value.shape)}<{self.contents(value)}>"
        return json.dumps(value) if isinstance(value, str) else repr(value)

    def contents(self, array: Array | LazyArray) -> str:
        if array.size <= _LONGEST_LITERAL:
            return ",".join(map(_element, np.asarray(array).flat))
        return "@" + self.references.setdefault(id(array), (f"w{len(self.references)}", array))[0]

    def call(self, op: Operation, operands: str) -> str:
        attributes = [f"{name}={self.attribute(value)}" for name, value in op.attributes.items()]
        return f"{spelling_of(op.definition)}({', '.join(filter(None, [operands, *attributes]))})"

    def block(self, block: Block, title: str, indent: str) -> Iterator[str]:
        defines = self.declare(block.defines)
        yield f"{indent}{title}({self.typed(block.arguments)}){defines * (title != 'module')} {{"
        for op in block:
            yield from self.operation(op, indent + "  ")
        yield indent + "}"

    def operation(self, op: Operation, indent: str) -> Iterator[str]:
        defines = self.declare(op.defines)
        results = f"{self.typed(op.results)} = " if op.results else ""
        line = indent + results + self.call(op, ", ".join(map(self.value, op.operands))) + defines
        if self.locations and op.location.nodes:
            line += f" from {self.attribute(op.location.nodes)} in {json.dumps(op.location.file)}"
        for region in op.regions:
            yield line + " {"
            for block in region.blocks:
                yield from self.block(block, "block", indent + "  ")
            line = indent + "}"
        yield line


def format_with_weights(
    module: Module, weights_file: str = "", *, locations: bool = False
) -> tuple[str, dict[str, Array]]:
    """The text, and the large constants that it refers to, which belong in `weights_file`."""
    printer = _Printer(locations)
    body = "\n".join(printer.block(module.body, "module", ""))
    weights = {name: np.asarray(array) for name, array in printer.references.values()}
    stored = f" weights {json.dumps(weights_file)}" if weights and weights_file else ""
    outputs = ", ".join(map(_quoted, module.output_names))
    return f"opweld {VERSION}{stored}\n{body} -> ({outputs})\n", weights


def path(block: Block | None) -> str:
    """The regions that hold a block, from the inside out, as indented lines."""
    lines = ""
    while block and (op := block.parent):
        index = next((i for i, region in enumerate(op.regions) if block in region.blocks), 0)
        names = op.definition.region_names
        region = f"the {names[index]}" if index < len(names) else f"region {index}"
        result = f"%{_quoted(op.results[0].name)} = " if op.results and op.results[0].name else ""
        lines += f"\n    in {region} of {result}{op.name}"
        lines += f", from {op.location}" if op.location else ""
        block = op.block
    return lines


def describe(op: Operation, result_name: str = "") -> str:
    """The operation, its operands' types, and where it came from, as indented lines."""
    printer = _Printer()
    results = ", ".join(map(printer.value, op.results))
    results = results or (result_name and f"%{_quoted(result_name)}")
    text = "\n    " + (f"{results} = " if results else "")
    text += printer.call(op, printer.typed(op.operands))
    return text + (f"\n    from {op.location}" if op.location else "") + path(op.block)


def explain(op: Operation, problem: str, result_name: str = "") -> str:
    return f"{op.name}: {problem}{describe(op, result_name)}"
