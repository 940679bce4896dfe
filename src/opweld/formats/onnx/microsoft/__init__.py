"""ONNX Runtime's own operators, which its optimisers leave in published models."""

from opweld.formats.onnx.microsoft import attention, grouped, layers, quantised, rotary  # noqa: F401
