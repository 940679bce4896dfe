"""onnxruntime's module-level functions, and `install`, which stands in for that module."""

import operator
import sys

import opweld
from opweld.backend.target import host
from opweld.errors import Error

CPU = "CPUExecutionProvider"

seed: int | None = None


def get_available_providers() -> list[str]:
    return [CPU]


get_all_providers = get_available_providers


def get_device() -> str:
    return "CPU"


def get_version_string() -> str:
    """The onnxruntime version whose interface this follows, which is what clients test for."""
    return "1.32.0"


def get_build_info() -> str:
    return f"opweld {opweld.__version__} for {host().cpu}, as onnxruntime {get_version_string()}"


def has_collective_ops() -> bool:
    return False


def set_seed(value: int) -> None:
    """Make later sessions repeatable, in the random operators that have no seed of their own."""
    global seed
    seed = operator.index(value) % 2**63


def preload_dlls(
    cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None
) -> None:
    """These are the libraries of providers that opweld lacks. It needs none of them."""


def disable_telemetry_events() -> None:
    """opweld has no telemetry."""


def enable_telemetry_events() -> None:
    """opweld has no telemetry."""


def set_default_logger_severity(severity: int) -> None:
    """opweld keeps no log: it raises errors, and warns through `warnings`."""


def set_default_logger_verbosity(verbosity: int) -> None:
    """opweld keeps no log."""


def install() -> None:
    """Make `import onnxruntime` give `opweld.ort` in this process."""
    ours = sys.modules["opweld.ort"]
    if sys.modules.get("onnxruntime", ours) not in (ours, None):
        raise Error(
            "onnxruntime is already imported; call ort.install() before anything imports it"
        )
    for name in [name for name in sys.modules if name.startswith("opweld.ort.capi")]:
        sys.modules[name.replace("opweld.ort", "onnxruntime")] = sys.modules[name]
    sys.modules["onnxruntime"] = ours
