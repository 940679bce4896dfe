"""ONNX's protobuf messages, without the onnx package.

Importing that package imports ml_dtypes, which takes longer than compiling most models.
"""

import importlib
import importlib.machinery
import importlib.util
import sys
from types import ModuleType
from typing import TYPE_CHECKING

from opweld.runtime.system import interrupts

__all__ = ["imported", "pb"]

_GENERATED = "onnx.onnx_ml_pb2"


def imported(module: str) -> ModuleType:
    """A part of the onnx package, for the few models that need more than its messages."""
    if module in sys.modules:
        return importlib.import_module(module)
    with interrupts.deferred():  # an import that is cut short would stay half done
        return importlib.import_module(module)


def _generated() -> ModuleType:
    """Protobuf keeps one class for each message, so a later `import onnx` gives the same ones."""
    package = None if "onnx" in sys.modules else importlib.util.find_spec("onnx")
    folders = package.submodule_search_locations if package else None
    spec = importlib.machinery.PathFinder.find_spec(_GENERATED, folders) if folders else None
    if not (spec and spec.loader):
        return imported(_GENERATED)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    import onnx as pb
else:
    pb = _generated()
