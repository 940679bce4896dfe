"""Reading a model in any format."""

import importlib.util
from pathlib import Path
from typing import cast

from opweld.errors import Error, Unsupported
from opweld.formats import onnx, text
from opweld.formats.imported import Imported, Operators
from opweld.formats.paddle.files import GRAPHS
from opweld.ir import Module, Trait
from opweld.ir.printer import explain
from opweld.runtime.facts import NO_FACTS, Facts


def read_model(
    source: Path | bytes | Module, operators: Operators, facts: Facts = NO_FACTS
) -> Imported:
    """A module of the caller's own is copied, so that compiling does not change it."""
    if isinstance(source, Module):
        source.verify()
        imported = Imported(source.clone())
    elif isinstance(source, Path) and source.suffix.lower() == text.SUFFIX:
        imported = text.read(source)
    elif isinstance(source, Path) and source.suffix.lower() == ".pt2":
        if not importlib.util.find_spec("torch"):
            raise Unsupported(f"reading {source.name} needs PyTorch: pip install 'opweld[torch]'")
        return cast(Imported, importlib.import_module("opweld.formats.aten.exported").read(source))
    elif isinstance(source, Path) and source.suffix.lower() in GRAPHS:
        from opweld.formats.paddle import reader

        return reader.read(source, facts)
    else:
        return onnx.read(source, facts, operators)
    for op in imported.module.walk():
        if op.definition.has(Trait.INTERNAL):
            raise Error(explain(op, "belongs to a late stage of compiling, and cannot be loaded"))
    return imported
