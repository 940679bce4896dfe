"""Resolving what a user passes as a model to what a reader takes."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from opweld.errors import Error
from opweld.formats import registry
from opweld.store import reads
from opweld.store.model_pack import ModelPack, pack_at

if TYPE_CHECKING:
    from opweld.ir import Module

Source: TypeAlias = "str | os.PathLike[str] | bytes | Module"
_HUB = "hf:"


def resolve(source: Source) -> ModelPack | Path | bytes | Module:
    """A path becomes a model pack, or else the file that holds the model's graph."""
    if isinstance(source, str | os.PathLike):
        return pack_at(source) or _graph_file(Path(source), os.fspath(source).startswith(_HUB))
    if not isinstance(source, bytes):
        from opweld.ir import Module

        if not isinstance(source, Module):
            raise Error(f"a model is a path, bytes or a Module, not a {type(source).__name__}")
    return source


def as_source(source: Source) -> Path | bytes | Module:
    """Like `resolve`, but a model pack gives the model's file within it."""
    resolved = resolve(source)
    return resolved.checked() if isinstance(resolved, ModelPack) else resolved


def _graph_file(path: Path, is_on_hub: bool) -> Path:
    if is_on_hub:
        from opweld.formats import hub

        file = hub.download(path.as_posix().removeprefix(_HUB)).absolute()
    else:
        file = registry.resolve(path.absolute())
    if os.path.exists(file) and not file.is_file():  # noqa: PTH110  (it never raises)
        raise Error(f"cannot read {file}: it is not a regular file")
    reads.note(file, path)
    return file
