"""`onnxruntime.capi`. Clients reach into its submodules, each of which is this module here."""

import sys

from opweld.ort.binding import IOBinding, SessionIOBinding
from opweld.ort.exceptions import (
    EngineError,
    EPFail,
    Fail,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    NoSuchFile,
    NotImplemented,
    RuntimeException,
)
from opweld.ort.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from opweld.ort.session import InferenceSession, ModelMetadata, NodeArg
from opweld.ort.values import OrtDevice, OrtValue

__all__ = [
    "EPFail",
    "EngineError",
    "ExecutionMode",
    "ExecutionOrder",
    "Fail",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "ModelMetadata",
    "NoSuchFile",
    "NodeArg",
    "NotImplemented",
    "OrtDevice",
    "OrtValue",
    "RunOptions",
    "RuntimeException",
    "SessionIOBinding",
    "SessionOptions",
]

for _name in ("onnxruntime_pybind11_state", "_pybind_state", "onnxruntime_inference_collection"):
    globals()[_name] = sys.modules[f"{__name__}.{_name}"] = sys.modules[__name__]
