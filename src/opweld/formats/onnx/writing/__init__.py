"""Writing a module as standard ONNX. Importing the families of operations registers them."""

from opweld.formats.onnx.writing import arithmetic, layers, views
from opweld.formats.onnx.writing.model import write

__all__ = ["arithmetic", "layers", "views", "write"]
