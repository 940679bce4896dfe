"""Marks for the tests that need what only some systems have."""

import ctypes
import importlib.util
import os
import sys
import tempfile
from pathlib import Path

import pytest

IS_WINDOWS = os.name == "nt"
IS_WINE = IS_WINDOWS and hasattr(ctypes.CDLL("ntdll"), "wine_get_version")
NO_FILE = ctypes.FormatError(2).rstrip(".") if IS_WINDOWS else "No such file"  # in a message
IS_QEMU = "OPWELD_TESTS_NATIVE_PYTHON" in os.environ  # which `tools.emulate` sets


def not_on_windows(lack):
    return pytest.mark.skipif(IS_WINDOWS, reason=f"Windows has no {lack}")


def not_under_qemu(reason):
    return pytest.mark.skipif(IS_QEMU, reason=f"under qemu, {reason}")


def only_on_linux(need):
    return pytest.mark.skipif(sys.platform != "linux", reason=f"it needs Linux's {need}")


def require(module):
    """Fail as its import would, for a module that only a child process imports."""
    if not importlib.util.find_spec(module):
        raise ModuleNotFoundError(f"No module named {module!r}", name=module)


def _can_link():
    """Windows asks for a privilege, and Wine 8 only pretends to."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            Path(folder, "link").symlink_to(folder)
        except OSError:
            return False
        return Path(folder, "link").is_symlink()


HAS_LINKS = _can_link()
add_link = Path.symlink_to if HAS_LINKS else Path.hardlink_to
needs_links = pytest.mark.skipif(not HAS_LINKS, reason="it cannot make symbolic links here")
needs_fork = not_on_windows("fork")
needs_modes = not_on_windows("Unix permissions")
needs_ruff = not_under_qemu("Python cannot start ruff, an Arm program")
