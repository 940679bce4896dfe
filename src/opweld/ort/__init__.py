"""onnxruntime's Python interface: `from opweld import ort`, and change nothing else."""

from opweld.ort.binding import IOBinding
from opweld.ort.environment import (
    disable_telemetry_events,
    enable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_device,
    install,
    set_default_logger_severity,
    set_default_logger_verbosity,
)
from opweld.ort.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from opweld.ort.session import InferenceSession, ModelMetadata, NodeArg
from opweld.ort.values import OrtValue

__version__ = "1.32.0"  # of the interface that this follows, which is what clients test for

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "__version__",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "install",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]
