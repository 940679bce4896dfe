"""The systems that can be emulated, and what each emulator needs to run conda-forge's Python."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

import platformdirs
from huggingface_hub import constants

from benchmarks import workloads

HOME = platformdirs.user_cache_path("opweld-emulators")
VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"  # so our bytecode serves there too


class System(ABC):
    target: str  # opweld's name for code that runs on it
    conda_platform: str
    conda_packages: tuple[str, ...] = ()
    wheel_platform: str
    site_packages: str
    needs: dict[str, str]  # programs or files, with the Debian package of each
    absent: dict[str, str]  # the tests' packages that have no wheel for it, with their modules

    def lack(self) -> str:
        """Why this machine cannot emulate it, if it cannot."""
        if (sys.platform, platform.machine()) != ("linux", "x86_64"):
            return "the emulators run on x86-64 Linux"
        for name, package in {"micromamba": "micromamba", **self.needs}.items():
            if not (shutil.which(name) or Path("/", name).is_file()):
                return f"{name} is missing: install {package}"
        return ""

    @abstractmethod
    def adapt(self, prefix: Path) -> None:
        """Make a newly installed Python fit for the emulator."""

    @abstractmethod
    def command(self, prefix: Path) -> list[str]: ...

    def variables(self, prefix: Path) -> dict[str, str]:
        return {}

    def search_path(self, *folders: Path) -> str:
        return ":".join(map(str, folders))


class Wine(System):
    target = "x86-64-v3-windows"
    conda_platform, wheel_platform = "win-64", "x86_64-pc-windows-msvc"
    site_packages = "Lib/site-packages"
    needs = {"wine": "wine and wine64", "ld": "binutils"}  # noqa: RUF012
    absent = {"triton": "triton"}  # noqa: RUF012
    _UNWANTED = "mscoree,mshtml,winedbg.exe,winemenubuilder.exe"
    # Wine's C and C++ runtimes lack some of what NumPy and ONNX Runtime call.
    _MICROSOFTS_OWN = "ucrtbase,concrt140,msvcp140,msvcp140_1,vcruntime140,vcruntime140_1"
    # Under Wine 8, Python cannot start if a standard stream is a file.
    _THROUGH_PIPES = """
        [ -f /dev/fd/0 ] && exec < <(cat)
        [ -f /dev/fd/1 ] && exec > >(cat)
        [ -f /dev/fd/2 ] && exec 2> >(cat >&2)
        exec "$@"
    """

    def adapt(self, prefix: Path) -> None:
        (prefix / "DLLs/_wmi.pyd").unlink(missing_ok=True)  # Wine 8 aborts in it
        # Rust's wheels take their random numbers from a library that Wine 8 does not have.
        forwarder = prefix / "bcryptprimitives.def"
        forwarder.write_text("EXPORTS\nProcessPrng = advapi32.SystemFunction036\n")
        link = ["ld", "-m", "i386pep", "--shared", "--entry", "0", forwarder]
        subprocess.run([*link, "-o", forwarder.with_suffix(".dll")], check=True)

    def command(self, prefix: Path) -> list[str]:
        return ["bash", "-c", self._THROUGH_PIPES, "bash", "wine", str(prefix / "python.exe")]

    def variables(self, prefix: Path) -> dict[str, str]:
        return {
            "WINEPREFIX": str(HOME / "wine"),
            "WINEDEBUG": "-all",
            "WINEPATH": self.search_path(prefix, prefix / "Library/bin"),
            "WINEDLLOVERRIDES": f"{self._UNWANTED}=;{self._MICROSOFTS_OWN}=n,b",
            # This machine's downloads serve there too. Wine 8 only pretends to make links.
            "OPWELD_MODELS_DIR": self.search_path(workloads.CACHE),
            "HF_HOME": self.search_path(Path(constants.HF_HOME)),
            "HF_HUB_DISABLE_SYMLINKS": "1",
            # Windows' sockets refuse the longest timeouts that Linux takes.
            **dict.fromkeys(["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"], "600"),
            "KMP_AFFINITY": "disabled",  # PyTorch's OpenMP would ask what Wine 8 cannot answer
            "LC_ALL": "C.UTF-8",  # for the names of files. Windows' code page is still 1252
        }

    def search_path(self, *folders: Path) -> str:
        return ";".join(f"Z:{folder}".replace("/", "\\") for folder in folders)


@dataclass
class Qemu(System):
    target: str
    cpu: str
    part: int  # Arm's number for the core that it stands for
    features: str  # as Linux lists them

    _C_LIBRARY, _COMPILER = "/usr/aarch64-linux-gnu", "aarch64-linux-gnu-gcc"
    # The dynamic build has plugins, which abort when a forked child starts a thread.
    _EMULATOR = "qemu-aarch64-static"
    _PTXAS = "triton/backends/nvidia/bin/ptxas"
    conda_platform, wheel_platform = "linux-aarch64", "aarch64-manylinux_2_35"
    conda_packages = ("libstdcxx",)
    site_packages = f"lib/python{VERSION}/site-packages"
    needs = {_EMULATOR: "qemu-user-static", _COMPILER: "gcc-aarch64-linux-gnu"}  # noqa: RUF012
    absent = {"paddlepaddle": "paddle"}  # noqa: RUF012

    def adapt(self, prefix: Path) -> None:
        """A script for each CPU stands for Python, so that `sys.executable` can be started."""
        for each in SYSTEMS.values():
            if isinstance(each, Qemu):
                (script,) = each.command(prefix)
                options = "-cpu", each.cpu, "-L", str(each._root(prefix)), "-0", script
                emulator = str(shutil.which(self._EMULATOR))
                command = shlex.join([emulator, *options, str(prefix / "bin/python")])
                Path(script).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
                Path(script).chmod(0o755)

    def _root(self, prefix: Path) -> Path:
        """Files that hide this machine's. ONNX Runtime crashes on an x86 CPU's description."""
        (root := prefix / f"root-{self.target}").mkdir()
        (root / "lib").symlink_to(f"{self._C_LIBRARY}/lib")
        (root / "proc").mkdir()
        (root / "compilers").mkdir()
        (root / "compilers/cc").symlink_to(str(shutil.which(self._COMPILER)))
        core = f"Features\t: {self.features}\nCPU implementer\t: 0x41\nCPU architecture: 8\n"
        core += f"CPU variant\t: 0x1\nCPU part\t: {self.part:#x}\nCPU revision\t: 1\n\n"
        cores = (f"processor\t: {number}\n{core}" for number in range(os.cpu_count() or 1))
        (root / "proc/cpuinfo").write_text("".join(cores))
        return root

    def command(self, prefix: Path) -> list[str]:
        return [str(prefix / f"bin/python-{self.target}")]

    def variables(self, prefix: Path) -> dict[str, str]:
        return {
            "PATH": f"{prefix}/root-{self.target}/compilers:{os.environ['PATH']}",
            "PYTEST_PLUGINS": "tools.emulate.native_llvm",
            "OPWELD_TESTS_NATIVE_PYTHON": sys.executable,
            # Triton could not start the copy that it has for Arm.
            "TRITON_PTXAS_PATH": f"{sysconfig.get_path('platlib')}/{self._PTXAS}",
        }

    def search_path(self, *folders: Path) -> str:
        return super().search_path(*folders, Path(__file__).with_name("under_qemu"))


_ARMV8_2 = "fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp asimdrdm lrcpc dcpop asimddp"
SYSTEMS: dict[str, System] = {
    "windows": Wine(),
    "neoverse-n1": Qemu("aarch64+dotprod-linux", "neoverse-n1", 0xD0C, _ARMV8_2),
    "i8mm": Qemu("aarch64+i8mm-linux", "max,sve=off,sme=off,pauth=off", 0xD40, f"{_ARMV8_2} i8mm"),
}
