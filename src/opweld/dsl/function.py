"""The function that is being emitted, which every statement of the DSL appends to."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from opweld.backend.target import Target
from opweld.dsl.assembly import VOID, Module, Operand, Type, llvm_type

if TYPE_CHECKING:
    from opweld.dsl.routine import Routine
    from opweld.dsl.values import Val

__all__ = ["Function", "current", "llvm_type", "target"]

_active: ContextVar[Function] = ContextVar("function")
current = _active.get


class Function:
    """An LLVM module with one function. `known` holds the values that dominate this point."""

    def __init__(self, module: Module, target: Target) -> None:
        self.module, self.builder, self.target = module, module.builder, target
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

    def call(self, name: str, result: Type | None, arguments: Sequence[Operand]) -> Operand:
        callee = self.module.declare(name, result or VOID, [x.type for x in arguments])
        return self.builder.call(callee, result or VOID, arguments)


def target() -> Target:
    return current().target
