"""Native functions. Each compiles to an object of its own, once per process and target."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias

from opweld.backend import codegen
from opweld.backend.target import Target
from opweld.dsl.assembly import POINTER, VOID, Module, Operand, llvm_type
from opweld.dsl.function import Function, current
from opweld.dsl.memory import Ptr
from opweld.dsl.values import Number, Val, val
from opweld.dtypes import DType, i64, u8


@dataclass(frozen=True)
class PointerTo:
    dtype: DType


Parameter: TypeAlias = DType | PointerTo
BYTES, WORDS = PointerTo(u8), PointerTo(i64)


@dataclass(eq=False)
class Unit:
    """A routine's LLVM IR for one target."""

    source: str
    target: Target
    optimise: bool
    callees: tuple[Routine, ...]
    code: bytes = b""  # once it is compiled

    @property
    def only_delegates(self) -> bool:
        """Whether it calls other routines, and has no vector code of its own."""
        return bool(self.callees) and not re.search(r"<\d+ x ", self.source)

    @cached_property
    def unoptimised(self) -> Unit:
        return replace(self, optimise=False)

    def compile(self) -> bytes:
        if not self.code:
            self.code = codegen.object_code(self.source, self.target, optimise=self.optimise)
        return self.code


class Routine:
    """A function whose body the DSL emits. Without a body, it is one that the linker must find."""

    def __init__(
        self,
        name: str,
        parameters: Sequence[Parameter],
        result: DType | None = None,
        body: Callable[..., None] | None = None,
        *,
        optimise: bool = True,
    ) -> None:
        self.name, self.parameters, self.result = name, parameters, result
        self.body, self.optimise = body, optimise
        self._units: dict[Target, Unit] = {}
        types = [llvm_type(p) if isinstance(p, DType) else POINTER for p in parameters]
        self._signature = (llvm_type(result) if result else VOID, types)

    def _declared(self) -> Operand:
        if self.body or self._units:
            current().callees[self] = None
        return current().module.declare(self.name, *self._signature)

    def _call(self, callee: Operand, arguments: Sequence[Number | Ptr]) -> Val:
        values = [
            x.llvm if isinstance(x, Ptr) else val(x, type if isinstance(type, DType) else None).llvm
            for x, type in zip(arguments, self.parameters, strict=True)
        ]
        return Val(current().builder.call(callee, self._signature[0], values), self.result or i64)

    def __call__(self, *arguments: Number | Ptr) -> Val:
        return self._call(self._declared(), arguments)

    def call_at(self, address: Val, *arguments: Number | Ptr) -> Val:
        """Call another function of the same type."""
        return self._call(Ptr.at(address).llvm, arguments)

    @property
    def address(self) -> Val:
        return Ptr(self._declared(), u8).address

    def unit(self, target: Target) -> Unit:
        if target not in self._units:
            assert self.body is not None
            function = Function(Module(self.name, *self._signature, target.triple), target)
            with function.emitting():
                self.body(*map(_wrap, function.module.arguments, self.parameters))
            if not function.builder.block.is_terminated:
                function.builder.ret()
            callees = tuple(function.callees)
            self._units[target] = Unit(str(function.module), target, self.optimise, callees)
        return self._units[target]

    def freeze(self, target: Target) -> None:
        """Emit for this one target, then drop the body, to free all that it refers to."""
        self.unit(target)
        self.body = None


def _wrap(argument: Operand, type: Parameter) -> Val | Ptr:
    return Val(argument, type) if isinstance(type, DType) else Ptr(argument, type.dtype)


def routine(
    *parameters: Parameter, result: DType | None = None, optimise: bool = True
) -> Callable[[Callable[..., None]], Routine]:
    return lambda body: Routine(
        f"opweld_{body.__name__}", parameters, result, body, optimise=optimise
    )


def units_of(routines: Iterable[Routine], target: Target) -> Iterator[Unit]:
    """The units of these routines and of all that they call, each as soon as it is emitted."""
    seen, pending = set[str](), list(routines)
    while pending:
        each = pending.pop()
        if each.name not in seen:
            seen.add(each.name)
            yield (unit := each.unit(target))
            pending += unit.callees
