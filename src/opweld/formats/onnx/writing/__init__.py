"""Writing a module as standard ONNX. Importing the families of operations registers them."""

from opweld.formats.onnx.writing import arithmetic, integers, layers, views
from opweld.formats.onnx.writing.model import write

__all__ = ["arithmetic", "integers", "layers", "views", "write"]
