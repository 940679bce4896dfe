"""Writing LLVM's assembly language. Nothing else spells an instruction, a type or a constant.

llvmlite's own builder makes a tree of objects first, and takes several times as long.
"""

import ctypes
import itertools
import re
import struct
from collections.abc import Iterable, Sequence
from functools import cache
from typing import TypeAlias

from opweld.dtypes import DType

Type: TypeAlias = str
POINTER, VOID = "ptr", "void"
_FLOATS = {16: "half", 32: "float", 64: "double"}
_VECTOR = re.compile(r"<(\d+) x (\w+)>")
_ESCAPED = [chr(x) if 32 <= x < 127 and chr(x) not in '"\\' else f"\\{x:02X}" for x in range(256)]


@cache
def llvm_type(dtype: DType, lanes: int = 1) -> Type:
    usual = _FLOATS[dtype.bits] if dtype.is_float else f"i{dtype.bits}"
    scalar = {DType.bool: "i1", DType.bf16: "bfloat"}.get(dtype, usual)
    return f"<{lanes} x {scalar}>" if lanes > 1 else scalar


@cache
def mangled(type: Type) -> str:
    """A type as the names of overloaded intrinsics spell it."""
    if vector := _VECTOR.fullmatch(type):
        return f"v{vector[1]}{mangled(vector[2])}"
    return next((f"f{bits}" for bits, name in _FLOATS.items() if name == type), type)


class Operand:
    """A register, a global or a constant. `typed` is its name after its type."""

    __slots__ = ("name", "type", "typed")

    def __init__(self, type: Type, name: str) -> None:
        self.type, self.name, self.typed = type, name, f"{type} {name}"

    @property
    def is_constant(self) -> bool:
        return self.name[0] not in "%@"


def number(value: float, dtype: DType) -> Operand:
    if not dtype.is_float:
        return Operand(llvm_type(dtype), str(int(value)))
    if dtype.bits == 16:
        return Operand("half", f"0xH{struct.pack('>e', value).hex()}")
    rounded = ctypes.c_float(value).value if dtype.bits == 32 else value
    return Operand(llvm_type(dtype), f"0x{struct.pack('>d', rounded).hex()}")


def splat(item: Operand, lanes: int) -> Operand:
    return Operand(f"<{lanes} x {item.type}>", f"splat ({item.typed})")


def vector(items: Sequence[Operand]) -> Operand:
    return Operand(f"<{len(items)} x {items[0].type}>", f"<{listed(items)}>")


def array(items: Sequence[Operand], element: Type) -> Operand:
    return Operand(f"[{len(items)} x {element}]", f"[{listed(items)}]")


def zero_array(count: int, element: Type) -> Operand:
    return Operand(f"[{count} x {element}]", "zeroinitializer")


def string(data: bytes) -> Operand:
    return Operand(f"[{len(data)} x i8]", f'c"{data.decode("latin-1").translate(_ESCAPED)}"')


def listed(operands: Iterable[Operand]) -> str:
    return ", ".join([each.typed for each in operands])


class Block:
    def __init__(self, name: str) -> None:
        self.label, self.lines, self.is_terminated = f"%{name}", [f"{name}:"], False


class Builder:
    """A function's instructions. Each method appends one to `block`."""

    def __init__(self) -> None:
        self._numbers, self._blocks = itertools.count(), list[Block]()
        self._entry, self.block = self.new_block(), self.new_block()

    def lines(self) -> list[str]:
        entry, first, *_ = self._blocks
        rest = [line for block in self._blocks[1:] for line in block.lines]
        return [*entry.lines, f"br label {first.label}", *rest]

    def new_block(self) -> Block:
        self._blocks.append(Block(f"b{len(self._blocks)}"))
        return self._blocks[-1]

    def _value(self, type: Type, instruction: str) -> Operand:
        name = f"%v{next(self._numbers)}"
        self.block.lines.append(f"{name} = {instruction}")
        return Operand(type, name)

    def _end(self, instruction: str) -> None:
        assert not self.block.is_terminated
        self.block.lines.append(instruction)
        self.block.is_terminated = True

    def branch(self, to: Block) -> None:
        self._end(f"br label {to.label}")

    def branch_on(self, condition: Operand, to: Block, otherwise: Block, *, rarely: bool) -> None:
        weights = ', !prof !{!"branch_weights", i32 1, i32 2000}' if rarely else ""
        self._end(f"br {condition.typed}, label {to.label}, label {otherwise.label}{weights}")

    def ret(self, result: Operand | None = None) -> None:
        self._end(f"ret {result.typed if result else VOID}")

    def phi(self, arrivals: Sequence[tuple[Operand, Block]]) -> Operand:
        type = arrivals[0][0].type
        pairs = ", ".join(f"[{value.name}, {block.label}]" for value, block in arrivals)
        return self._value(type, f"phi {type} {pairs}")

    def call(self, callee: Operand, result: Type, arguments: Sequence[Operand]) -> Operand:
        instruction = f"call {result} {callee.name}({listed(arguments)})"
        if result != VOID:
            return self._value(result, instruction)
        self.block.lines.append(instruction)
        return Operand(VOID, "poison")

    def binary(self, operation: str, a: Operand, b: Operand, result: Type = "") -> Operand:
        """Arithmetic, or a comparison, whose `result` is not of its operands' type."""
        return self._value(result or a.type, f"{operation} {a.typed}, {b.name}")

    def negate(self, x: Operand) -> Operand:
        return self._value(x.type, f"fneg {x.typed}")

    def cast(self, operation: str, x: Operand, type: Type) -> Operand:
        return x if x.type == type else self._value(type, f"{operation} {x.typed} to {type}")

    def bitcast(self, x: Operand, type: Type) -> Operand:
        return self.cast("bitcast", x, type)

    def select(self, condition: Operand, a: Operand, b: Operand) -> Operand:
        return self._value(a.type, f"select {condition.typed}, {a.typed}, {b.typed}")

    def extract(self, vector: Operand, lane: Operand, type: Type) -> Operand:
        return self._value(type, f"extractelement {vector.typed}, {lane.typed}")

    def insert(self, vector: Operand, lane: Operand, item: Operand) -> Operand:
        return self._value(vector.type, f"insertelement {vector.typed}, {item.typed}, {lane.typed}")

    def shuffle(self, a: Operand, b: Operand, picks: Sequence[int], type: Type) -> Operand:
        mask = f"<i32 {', i32 '.join(map(str, picks))}>" if any(picks) else "zeroinitializer"
        return self._value(type, f"shufflevector {a.typed}, {b.typed}, <{len(picks)} x i32> {mask}")

    def allocate(self, type: Type, count: int = 1) -> Operand:
        """A stack slot. It goes in the entry block, where LLVM can turn it into registers."""
        here, self.block = self.block, self._entry
        slot = self._value(POINTER, f"alloca {type}, i32 {count}")
        self.block = here
        return slot

    def offset(self, pointer: Operand, count: Operand, element: Type) -> Operand:
        return self._value(POINTER, f"getelementptr {element}, {pointer.typed}, {count.typed}")

    def load(self, pointer: Operand, type: Type, align: int = 0) -> Operand:
        return self._value(type, f"load {type}, {pointer.typed}{_aligned(align)}")

    def store(self, value: Operand, pointer: Operand, align: int = 0) -> None:
        self.block.lines.append(f"store {value.typed}, {pointer.typed}{_aligned(align)}")

    def atomic_load(self, pointer: Operand, type: Type, align: int) -> Operand:
        return self._value(type, f"load atomic {type}, {pointer.typed} seq_cst{_aligned(align)}")

    def atomic(self, operation: str, pointer: Operand, x: Operand) -> Operand:
        return self._value(x.type, f"atomicrmw {operation} {pointer.typed}, {x.typed} seq_cst")

    def compare_swap(self, pointer: Operand, expected: Operand, new: Operand) -> Operand:
        instruction = f"cmpxchg {listed([pointer, expected, new])} seq_cst seq_cst"
        outcome = self._value(f"{{{new.type}, i1}}", instruction)
        return self._value("i1", f"extractvalue {outcome.typed}, 1")


def _aligned(align: int) -> str:
    return f", align {align}" if align else ""


class Module:
    """One function, with the globals that it refers to."""

    def __init__(self, name: str, result: Type, parameters: Sequence[Type], triple: str) -> None:
        self.builder = Builder()
        self.arguments = [Operand(type, f"%a{i}") for i, type in enumerate(parameters)]
        self._start = f'define {result} @"{name}"({listed(self.arguments)}) nounwind {{'
        self._triple = f'target triple = "{triple}"'
        self._globals = {name: ""}

    def __str__(self) -> str:
        body = self.builder.lines()
        return "\n".join([self._triple, self._start, *body, "}", *self._globals.values()])

    def _global(self, name: str, line: str) -> Operand:
        self._globals.setdefault(name, line)
        return Operand(POINTER, f'@"{name}"')

    def declare(self, name: str, result: Type, parameters: Sequence[Type]) -> Operand:
        return self._global(name, f'declare {result} @"{name}"({", ".join(parameters)})')

    def constant(self, value: Operand) -> Operand:
        name = f"constant.{len(self._globals)}"
        return self._global(name, f'@"{name}" = private constant {value.typed}')

    def variable(self, name: str, initial: Operand, *, per_thread: bool) -> Operand:
        """Modules that are linked into one object share it by its name."""
        kind = "weak_odr thread_local" if per_thread else "weak_odr"
        return self._global(name, f'@"{name}" = {kind} global {initial.typed}, align 128')
