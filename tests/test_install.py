"""Installed away from the checkout, with no compiler to be found."""

import os
import shutil
import subprocess
import sys

import pytest

from benchmarks import workloads
from tests.support import ROOT
from tests.support.systems import IS_WINDOWS, IS_WINE, not_under_qemu


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(folder):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", folder, ROOT)
    return next(folder.glob("opweld-*.whl"))


def git_url(folder):
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "."], [*author, "commit", "-m", "snapshot"]):
        run("git", *step, cwd=folder)
    return f"git+{folder.as_uri()}"


@pytest.mark.skipif(IS_WINE, reason="it has no Git, and tools.emulate.answers tries the wheel")
@not_under_qemu("a venv's Python cannot be started, and tools.emulate.answers tries the wheel")
@pytest.mark.parametrize("package", [wheel, git_url])
def test_demo_and_run_work(tmp_path, package):
    scripts = tmp_path / "venv" / ("Scripts" if IS_WINDOWS else "bin")
    run(sys.executable, "-m", "venv", scripts.parent)
    run(scripts / "pip", "install", package(tmp_path / "package"))
    bare = {"cwd": tmp_path, "env": {"PATH": str(scripts), "HOME": str(tmp_path)}}
    if IS_WINDOWS:
        bare["env"] |= {"SYSTEMROOT": os.environ["SYSTEMROOT"], "OPWELD_CACHE_DIR": "cache"}
    assert not any(shutil.which(name, path=scripts) for name in ("cc", "gcc", "clang", "ld"))
    assert "All results match" in run(scripts / "opweld", "demo", **bare)
    assert "stateN: float32[2,1,128]" in run(scripts / "opweld", "run", workloads.silero(), **bare)
    assert list(scripts.parent.glob("[Ll]ib/**/site-packages/opweld/py.typed"))
