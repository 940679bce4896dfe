"""Reading ONNX models. Importing the families of operators registers their translations."""

from opweld.formats.onnx import arithmetic, control, layers, shapes
from opweld.formats.onnx.reader import read

__all__ = ["arithmetic", "control", "layers", "read", "shapes"]
