"""Reading ONNX models."""

from opweld.formats.onnx.reader import read

__all__ = ["read"]
