"""What onnxruntime offers at the top of its module, and standing in for that module."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

from opweld.errors import Error
from opweld.ort import exceptions

CPU = "CPUExecutionProvider"


def get_available_providers() -> list[str]:
    return [CPU]


get_all_providers = get_available_providers


def get_device() -> str:
    return "CPU"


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
    capi = module_from_spec(ModuleSpec("onnxruntime.capi", None, is_package=True))
    vars(ours)["capi"] = sys.modules[capi.__name__] = capi
    for name in ("onnxruntime_pybind11_state", "_pybind_state"):
        vars(capi)[name] = sys.modules[f"{capi.__name__}.{name}"] = exceptions
    sys.modules["onnxruntime"] = ours
