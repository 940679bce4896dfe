"""opweld compiles neural networks to native code, and runs them."""

import importlib
from typing import TYPE_CHECKING, Any

from opweld.errors import Error, Status

if TYPE_CHECKING:
    from opweld.model import Executor, Model, load

__version__ = "0.1.0"
__all__ = ["Error", "Executor", "Model", "Status", "__version__", "load"]


def __getattr__(name: str) -> Any:
    """NumPy and LLVM load with the first model, not with the package."""
    if name in __all__:
        return getattr(importlib.import_module("opweld.model"), name)
    raise AttributeError(f"module 'opweld' has no attribute {name!r}")
