"""The function that is being emitted, which every statement of the DSL appends to."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import TYPE_CHECKING, Any

from llvmlite import ir

from opweld.backend.target import Target
from opweld.dtypes import DType

if TYPE_CHECKING:
    from opweld.dsl.routine import Routine
    from opweld.dsl.values import Val

POINTER = ir.PointerType()
_active: ContextVar[Function] = ContextVar("function")


@cache
def llvm_type(dtype: DType, lanes: int = 1) -> Any:
    if dtype.is_float:
        scalar = {16: ir.HalfType, 32: ir.FloatType, 64: ir.DoubleType}[dtype.bits]()
    else:
        scalar = ir.IntType(1 if dtype is DType.bool else dtype.bits)
    return ir.VectorType(scalar, lanes) if lanes > 1 else scalar


def mangled(type: Any) -> str:
    """A type as the names of overloaded intrinsics spell it."""
    if isinstance(type, ir.VectorType):
        return f"v{type.count}{type.element.intrinsic_name}"
    return str(type.intrinsic_name)


class Function:
    """An LLVM module with one function. `known` holds the values that dominate this point."""

    def __init__(self, name: str, signature: Any, target: Target) -> None:
        self.target = target
        self.module = ir.Module(name)
        self.module.triple = target.triple
        self.llvm = ir.Function(self.module, signature, name)
        self.llvm.attributes.add("nounwind")
        self.entry = ir.IRBuilder(self.llvm.append_basic_block())
        self.builder = ir.IRBuilder(self.llvm.append_basic_block())
        self.entry.position_before(self.entry.branch(self.builder.block))
        self.callees: dict[Routine, None] = {}
        self.known: ChainMap[object, Val] = ChainMap()

    @contextmanager
    def emitting(self) -> Iterator[None]:
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)

    @contextmanager
    def scope(self) -> Iterator[None]:
        self.known = self.known.new_child()
        yield
        self.known = self.known.parents

    def stack_slot(self, type: Any, count: int = 1) -> Any:
        slot = self.entry.alloca(type, None if count == 1 else count)
        slot.type = POINTER
        return slot

    def declare(self, name: str, signature: Any) -> Any:
        return self.module.globals.get(name) or ir.Function(self.module, signature, name)

    def call(self, name: str, result: Any, arguments: Sequence[Any]) -> Any:
        signature = ir.FunctionType(result or ir.VoidType(), [x.type for x in arguments])
        return self.builder.call(self.declare(name, signature), arguments)


def current() -> Function:
    return _active.get()


def target() -> Target:
    return current().target
