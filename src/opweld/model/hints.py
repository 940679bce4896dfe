"""Shape hints: the sizes that a user expects, for the compiler's cost models."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from opweld.errors import Error
from opweld.runtime.image import Description

if TYPE_CHECKING:
    from opweld.formats.common.imported import Imported
    from opweld.ir import Symbol

# An input's name with its shape, in which None is no hint, or the name of a size with its value.
Hint: TypeAlias = int | Sequence[int | None]
Hints: TypeAlias = tuple[tuple[str, Hint], ...]

_LARGEST = 2**40


def canonical(given: Mapping[str, Hint] | None) -> Hints:
    """In a form that can be compared, and be part of a cache key."""
    if not isinstance(given, Mapping | None):
        raise Error(f"hints must map names to shapes or sizes, not be a {type(given).__name__}")
    return tuple(sorted((str(name), _canonical(name, x)) for name, x in (given or {}).items()))


def _canonical(name: str, hint: Any) -> Hint:
    def size(number: Any) -> int:
        if not (hasattr(number, "__index__") and 0 < operator.index(number) <= _LARGEST):
            raise Error(f'the hint for "{name}" must be a positive size or a shape, not {hint!r}')
        return operator.index(number)

    if isinstance(hint, tuple | list):
        return tuple(None if each is None else size(each) for each in hint)
    return size(hint)


def check_names(hints: Hints, model: Description) -> None:
    """Refuse a hint that could have no effect, which is most likely a slip."""
    inputs = {info.name: info for info in model.inputs}
    sizes = {size for info in model.inputs for size in info.shape if isinstance(size, str)}
    for name, hint in hints:
        if isinstance(hint, int) and name in sizes:
            continue
        if name not in inputs:
            known = ", ".join(f'"{each}"' for each in (*inputs, *sorted(sizes)))
            raise Error(f'the hint for "{name}" fits no input or named size; there are {known}')
        declared, shape = inputs[name].shape, _as_shape(hint)
        fixed = ((n, m) for n, m in zip(declared, shape, strict=False) if isinstance(n, int) and m)
        if inputs[name].is_ranked and (
            len(shape) != len(declared) or any(n != m for n, m in fixed)
        ):
            raise Error(
                f'the hint for "{name}" is {list(shape)}, but its shape is {list(declared)}'
            )


def _as_shape(hint: Hint) -> Sequence[int | None]:
    return (hint,) if isinstance(hint, int) else hint


def by_symbol(hints: Hints, imported: Imported) -> dict[Symbol, int]:
    from opweld.ir import Symbol
    from opweld.ir.sizes import estimate, hinted
    from opweld.opset import name_size

    values = {size: n for size, n in _of_inputs(dict(hints), imported) if isinstance(size, Symbol)}
    with hinted(values):
        for op in imported.module.walk() if values else ():
            if op.definition is name_size:
                values[op.defines[0]] = max(estimate(op.attributes["size"]), 1)
    return values


def _of_inputs(hints: Mapping[str, Hint], imported: Imported) -> Iterator[tuple[object, int]]:
    declared = {x.name: x.shape for x in imported.declared.inputs} if imported.declared else {}
    for value in imported.module.inputs:
        names = declared.get(value.name) or [getattr(size, "name", "") for size in value.shape]
        named = [hints.get(name) if isinstance(name, str) else None for name in names]
        for shape in (named, _as_shape(hints.get(value.name, ()))):
            pairs = zip(value.shape, shape, strict=False)
            yield from ((size, n) for size, n in pairs if isinstance(n, int))
