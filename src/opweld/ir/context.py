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
# The names of the operations that `opset` exports. Any other built-in one gives way to a user's of
# the same name, so adding it breaks no program and no stored file.
PUBLIC: set[str] = set()

_QUALIFIER = "opweld."

active_builder: ContextVar[Builder | None] = ContextVar("builder", default=None)


def spelling_of(definition: Definition[...]) -> str:
    """Its name in the text form, which is qualified if a user's operation hides it."""
    return _QUALIFIER * (definition.is_built_in and definition.name in USERS_OWN) + definition.name


def definition_spelt(word: str) -> Definition[...] | None:
    return USERS_OWN.get(word) or BUILT_IN.get(word.removeprefix(_QUALIFIER))


def current_builder() -> Builder:
    builder = active_builder.get()
    if builder is None:
        raise Error("operations can only be created while a module, rule or pattern is being built")
    return builder
