"""An emulated system's Python, which is installed once in the user's cache folder."""

import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

from filelock import FileLock
from packaging.requirements import Requirement

from tools.emulate.systems import HOME, VERSION, System

CHECKOUT = Path(__file__).parents[2]
_ALWAYS_IMPORTED = "numpy", "llvmlite", "onnx", "google", "rich", "typer", "_pytest", "hypothesis"


class EmulatedPython:
    """It has this checkout's source and the tests' packages, or else only what a user installs."""

    def __init__(self, system: System, *, from_wheel: bool = False) -> None:
        self.system, self._from_wheel = system, from_wheel
        self._prefix = (
            HOME / f"{system.conda_platform}-{VERSION}-{'user' if from_wheel else 'test'}"
        )
        self._scratch = tempfile.TemporaryDirectory(prefix="opweld-emulate-")
        # The source hides the wheel's code, but not its version and its entry points.
        self._folders = [CHECKOUT / "src"] * (not from_wheel) + [Path(self._scratch.name), CHECKOUT]

    def __enter__(self) -> Self:
        HOME.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{self._prefix}.lock"):
            self._set_up()
        _uv("pip", "install", "--no-deps", "--reinstall", "--target", self._scratch.name, CHECKOUT)
        _compile_bytecode(self._folders[0])
        return self

    def __exit__(self, *_: object) -> None:
        self._scratch.cleanup()

    def run(self, *arguments: object, **options: Any) -> subprocess.CompletedProcess[Any]:
        """Like `subprocess.run`, but `env` adds to the environment."""
        variables = os.environ | self.system.variables(self._prefix)
        variables["PYTHONPATH"] = self.system.search_path(*self._folders)
        variables["OPWELD_TESTS_LACK"] = " ".join(self.system.absent.values())
        variables.pop("PYTHONDONTWRITEBYTECODE", None)
        command = [*self.system.command(self._prefix), *map(str, arguments)]
        return subprocess.run(command, **options | {"env": variables | options.get("env", {})})

    def _requirements(self) -> str:
        project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text("utf-8"))["project"]
        extras = ["language"] if self._from_wheel else ["language", "test"]
        lines = [*project["dependencies"], f"llvmlite=={version('llvmlite')}"]  # as packs require
        lines += ["pip"] * (not self._from_wheel)  # the tests download with it
        lines += [line for extra in extras for line in project["optional-dependencies"][extra]]
        return "\n".join(x for x in lines if Requirement(x).name not in self.system.absent)

    def _set_up(self) -> None:
        system, prefix, wanted = self.system, self._prefix, self._requirements()
        if not (installed := prefix / "requirements.txt").exists():
            shutil.rmtree(prefix, ignore_errors=True)  # what an interrupted run left
            create = ["micromamba", "create", "--quiet", "--yes", "--no-pyc", "--prefix", prefix]
            create += ["--platform", system.conda_platform, "--override-channels"]
            create += ["--channel", "conda-forge", f"python={VERSION}", *system.conda_packages]
            subprocess.run(create, check=True, env=os.environ | {"MAMBA_ROOT_PREFIX": str(HOME)})
            system.adapt(prefix)
            installed.touch()
        if installed.read_text() != wanted:
            packages = prefix / system.site_packages
            where = "--target", packages, "--python-platform", system.wheel_platform
            _uv("pip", "install", *where, *wanted.splitlines())
            _compile_bytecode(*(packages / name for name in _ALWAYS_IMPORTED))
            installed.write_text(wanted)


def _uv(*arguments: object) -> None:
    command = [sys.executable, "-m", "uv", "--quiet", *map(str, arguments)]
    subprocess.run([*command, "--python", sys.executable], check=True)


def _compile_bytecode(*folders: Path) -> None:
    """Here, since that takes ten times as long under qemu."""
    present = filter(Path.exists, folders)
    command = [sys.executable, "-m", "compileall", "-qq", "-x", "/tests?/", *present]
    subprocess.run(command, check=False)
