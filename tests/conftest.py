import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # test processes share the cores

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")

pytest_plugins = ["tests.support.lacking"]


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="run the long sweeps in full")


@pytest.fixture
def exhaustive(request):
    return request.config.getoption("--exhaustive")


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ["OPWELD_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True, scope="session")
def verifying_each_pass():
    from opweld.compiler.driver import Compilation

    Compilation.verifies_each_pass = True


@pytest.fixture
def open_folder():
    """Like `tmp_path`, but other users can reach it."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)


@pytest.fixture
def compiles(monkeypatch):
    """A list that grows by one whenever LLVM is asked for object code."""
    from opweld.backend import codegen

    calls, original = [], codegen.object_code

    def counted(*arguments, **options):
        calls.append(None)
        return original(*arguments, **options)

    monkeypatch.setattr(codegen, "object_code", counted)
    return calls
