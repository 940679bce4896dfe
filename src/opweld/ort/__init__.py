"""The core of onnxruntime's Python interface: `from opweld import ort`, and change nothing else."""

from opweld.ort.options import ExecutionMode, GraphOptimizationLevel, SessionOptions
from opweld.ort.session import InferenceSession, NodeArg

__all__ = [
    "ExecutionMode",
    "GraphOptimizationLevel",
    "InferenceSession",
    "NodeArg",
    "SessionOptions",
]
