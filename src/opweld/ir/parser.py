"""Reading the text form. docs/text-form.md has its grammar."""

import math
import re
from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from opweld.dtypes import REAL, STORED, Array, DType
from opweld.errors import Error
from opweld.ir.builder import Builder
from opweld.ir.context import definition_spelt
from opweld.ir.definition import Definition
from opweld.ir.graph import Block, Module, Region, Value
from opweld.ir.lazy import LazyArray
from opweld.ir.printer import VERSION
from opweld.ir.requirements import check_limits
from opweld.ir.sizes import FUNCTIONS, RESERVED, Size, Symbol, symbols_in
from opweld.ir.tokens import Token, Tokens
from opweld.ir.types import Location, TensorType
from opweld.limits import DEEPEST_TEXT, MOST_NODES

# Given the weights file that the text names ("" for none), a key in it, and the expected type.
Resolver = Callable[[str, str, TensorType], Array]

_RESULT = re.compile(r"\]\s*=")  # counting these takes a moment, where parsing takes minutes
_WORDS = {"True": True, "False": False, "inf": math.inf, "nan": math.nan}


def _no_weights(file: str, key: str, type: TensorType) -> Array:
    raise Error("this constant is stored by reference, so the text must be read from its file")


def parse(text: str, file: str = "<text>", resolve: Resolver = _no_weights) -> Module:
    """The verified module that a text describes. An error starts with its line and column."""
    return _Parser(Tokens(text, file), resolve).module()


class _Parser:
    def __init__(self, tokens: Tokens, resolve: Resolver) -> None:
        self.tokens, self.resolve, self.weights_file = tokens, resolve, ""
        self.values: ChainMap[str, Value] = ChainMap()
        self.fresh: dict[tuple[str, bool, str], Symbol] = {}
        self.starts: dict[object, Token] = {}
        self.depth = 0

    @contextmanager
    def _nested(self) -> Iterator[None]:
        self.depth += 1
        if self.depth > DEEPEST_TEXT:
            raise self.tokens.error(f"this is nested more than {DEEPEST_TEXT} deep")
        yield
        self.depth -= 1

    @contextmanager
    def _blaming(self, token: Token) -> Iterator[None]:
        try:
            yield
        except Error as error:
            culprit = self.starts.get(getattr(error, "operation", None), token)
            raise self.tokens.error(str(error), culprit) from None

    def module(self) -> Module:
        tokens = self.tokens
        if sum(1 for _ in _RESULT.finditer(tokens.source)) > MOST_NODES:
            raise tokens.error(f"the module has over {MOST_NODES:,} operations")
        tokens.expect("opweld")
        version = tokens.take("integer", "the format's version")
        if int(version.text) != VERSION:
            raise tokens.error(f"this opweld reads version {VERSION}, not {version.text}", version)
        if tokens.accept("weights"):
            self.weights_file = tokens.string()
        start = tokens.next
        body = self._block("module")
        body.defines = symbols_in([argument.shape for argument in body.arguments])
        tokens.expect("->")
        module = Module(body, tuple(tokens.items("()", self._name)))
        tokens.take("end", "the end of the text")
        with self._blaming(start):
            module.verify()
        return module

    def _name(self) -> str:
        quoted = self.tokens.next.kind == "string"
        return self.tokens.string() if quoted else self.tokens.take("word", "a name").text

    def _block(self, title: str) -> Block:
        self.tokens.expect(title)
        arguments = self.tokens.items("()", self._declaration)
        block = Block((type for _, type in arguments), self._defines())
        self.values = self.values.new_child()
        self._bind(arguments, block.arguments)
        self.tokens.expect("{")
        with self._nested():
            while not self.tokens.accept("}"):
                self._operation(block)
        self.values = self.values.parents
        return block

    def _declaration(self) -> tuple[Token, TensorType]:
        token = self.tokens.take("value", "a value such as %x")
        self.tokens.expect(":")
        return token, self._type(self._dtype())

    def _bind(self, declared: list[tuple[Token, TensorType]], values: tuple[Value, ...]) -> None:
        for (token, _), value in zip(declared, values, strict=True):
            if token.text in self.values:
                raise self.tokens.error(f"{token.text} is defined twice", token)
            spelling = (
                token.text[1:] if token.text.endswith('"') else token.text[1:].rsplit("#", 1)[0]
            )
            value.name = "" if spelling.isdigit() else self.tokens.unquote(spelling, token)
            self.values[token.text] = value

    def _defines(self) -> list[Symbol]:
        return self.tokens.items("[]", self._symbol) if self.tokens.accept("defines") else []

    def _operation(self, block: Block) -> None:
        tokens, results = self.tokens, []
        if tokens.next.kind == "value":
            results.append(self._declaration())
            while tokens.accept(","):
                results.append(self._declaration())
            tokens.expect("=")
        name = tokens.take("word", "an operation or '}'")
        if (definition := definition_spelt(name.text)) is None:
            raise tokens.error(f"there is no operation named {name.text}", name)
        operands: list[Value] = []
        attributes: dict[str, Any] = {}
        tokens.items("()", lambda: self._argument(definition, operands, attributes))
        defines, location = self._defines(), Location((), tokens.file, name.line)
        if tokens.accept("from"):
            nodes = tuple(tokens.items("[]", tokens.string))
            tokens.expect("in")
            location = Location(nodes, tokens.string())
        types = [type for _, type in results]
        with self._blaming(name):
            builder = Builder(block, location=location)
            op = builder.create(definition, operands, attributes, types=types, defines=defines)
        if len(op.results) != len(results):
            raise tokens.error(f"the result of {name.text} needs a name and a type", name)
        self.starts[op] = name
        while tokens.accept("{"):
            op.adopt([*op.regions, Region()])
            while not tokens.accept("}"):
                op.regions[-1].append(self._block("block"))
        self._bind(results, op.results)

    def _argument(
        self, definition: Definition[...], operands: list[Value], attributes: dict[str, Any]
    ) -> None:
        tokens = self.tokens
        if tokens.next.kind == "value" and not attributes:
            if tokens.next.text not in self.values:
                raise tokens.error(f"{tokens.next.text} is not defined before this use")
            operands.append(self.values[tokens.take().text])
            return
        name = tokens.take("word", "an attribute" if attributes else "a value or an attribute")
        if name.text in attributes:
            raise tokens.error(f"{name.text} is given twice", name)
        tokens.expect("=")
        # A narrow dtype's name is not reserved, so anywhere else it may be a size's.
        is_typed = definition.annotations.get(name.text) in (DType, Array, np.ndarray | LazyArray)
        attributes[name.text] = self._attribute(STORED if is_typed else REAL)

    def _attribute(self, dtypes: frozenset[DType] = REAL) -> object:
        tokens = self.tokens
        if tokens.next.text == "[":
            with self._nested():
                return tuple(tokens.items("[]", self._attribute))
        if tokens.next.kind == "string":
            return tokens.string()
        if DType.__members__.get(tokens.next.text) in dtypes:
            dtype = self._dtype()
            return self._array(self._type(dtype)) if tokens.next.text == "[" else dtype
        return self._number()

    def _number(self) -> Size | float:
        tokens = self.tokens
        negative = tokens.accept("-")
        if tokens.next.kind != "float" and tokens.next.text not in _WORDS:
            return self._size(negative)
        text = tokens.take().text
        number = _WORDS[text] if text in _WORDS else float(text)
        return -number if negative else number

    def _dtype(self) -> DType:
        if self.tokens.next.text not in DType.__members__:
            raise self.tokens.unexpected("a dtype such as f32")
        return DType[self.tokens.take().text]

    def _type(self, dtype: DType) -> TensorType:
        start, shape = self.tokens.next, tuple(self.tokens.items("[]", self._signed_size))
        with self._blaming(start):
            check_limits(shape)
        return TensorType(dtype, shape)

    def _array(self, type: TensorType) -> Array:
        tokens, start = self.tokens, self.tokens.next
        shape = tuple(size for size in type.shape if isinstance(size, int) and size >= 0)
        if shape != type.shape:
            raise tokens.error(f"no constant can have the type {type}")
        items = tokens.items("<>", lambda: self._name() if tokens.accept("@") else self._number())
        with self._blaming(start):
            if len(items) == 1 and isinstance(items[0], str):
                return self.resolve(self.weights_file, items[0], type)
            return _literal(items, type.dtype, shape)

    def _signed_size(self) -> Size:
        return self._size(self.tokens.accept("-"))

    def _size(self, negative: bool) -> Size:
        total: Size = 0
        while True:
            term = self._factor()
            while self.tokens.accept("*"):
                term = term * self._factor()
            total = total - term if negative else total + term
            if self.tokens.next.text not in ("+", "-"):
                return total
            negative = self.tokens.take().text == "-"

    def _factor(self) -> Size:
        tokens, start = self.tokens, self.tokens.next
        if start.kind == "integer":
            return int(tokens.take().text)
        symbol = self._symbol()
        if tokens.next.text != "(" or start.text not in FUNCTIONS:
            return symbol
        with self._nested():
            arguments = tokens.items("()", self._signed_size)
        if len(arguments) < 2 or (start.text == "div" and len(arguments) > 2):
            raise tokens.error(f"{start.text} cannot take {len(arguments)} arguments", start)
        return FUNCTIONS[start.text](*arguments)

    def _symbol(self) -> Symbol:
        tokens = self.tokens
        if tokens.next.text in RESERVED:
            raise tokens.unexpected("a size")
        name = tokens.string() if tokens.accept("$") else tokens.take("word", "a size").text
        if tokens.next.text not in ("?", "!"):
            return Symbol(name)
        signed, serial = tokens.take().text == "!", tokens.take("integer", "a number").text
        return self.fresh.setdefault((name, signed, serial), Symbol.fresh(name, signed=signed))


def _literal(items: list[Any], dtype: DType, shape: tuple[int, ...]) -> Array:
    if len(items) != math.prod(shape):
        raise Error(f"the shape has {math.prod(shape)} elements, but {len(items)} are given")
    low, high = dtype.limits if dtype.is_integer else (0, 1)
    for item in items:
        fits = isinstance(item, int) and low <= item <= high
        if not (isinstance(item, int | float) if dtype.is_float else fits):
            raise Error(f"{dtype} cannot hold {item}")
    with np.errstate(over="ignore"):
        wide = np.array(items, np.float64 if dtype.is_float else dtype.numpy)
        return wide.astype(dtype.numpy).reshape(shape)
