"""The ambient state that lets `x + y` build an operation."""

from __future__ import annotations

from contextvars import ContextVar
from typing import TYPE_CHECKING

from opweld.errors import Error

if TYPE_CHECKING:
    from opweld.ir.builder import Builder
    from opweld.ir.definition import Definition

BUILT_IN: dict[str, Definition[...]] = {}
USERS_OWN: dict[str, Definition[...]] = {}

active_builder: ContextVar[Builder | None] = ContextVar("builder", default=None)


def current_builder() -> Builder:
    builder = active_builder.get()
    if builder is None:
        raise Error("operations can only be created while a module, rule or pattern is being built")
    return builder
