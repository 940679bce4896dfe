"""Real clients give the same results under `ort.install()` as on ONNX Runtime."""

import pickle
import subprocess
import sys
from functools import cache

import pytest

from opweld.cli.engines import difference
from tests.support import ROOT


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    @cache
    def of(engine, client):
        arguments = of("onnxruntime", "piper")["close"] if client == "silero" else []
        file = tmp_path_factory.mktemp(client) / engine
        file.write_bytes(pickle.dumps(arguments))
        command = [sys.executable, "-m", "tests.support.clients", engine, client, file]
        subprocess.run(command, check=True, cwd=ROOT)
        return pickle.loads(file.read_bytes())

    return of


@pytest.mark.parametrize(
    ("client", "findings", "tolerance"),
    [
        ("rapidocr", 2, 1e-4),
        ("magika", 4, 1e-4),
        ("fastembed", 0, 1e-4),
        ("piper", 2, 1e-3),
        ("silero", 2, 1e-4),
    ],
)
def test_client(client, findings, tolerance, outcome):
    ours, theirs = outcome("opweld", client), outcome("onnxruntime", client)
    assert (ours["engine"], theirs["engine"]) == ("opweld", "onnxruntime")
    assert ours["exact"] == theirs["exact"] and len(ours["exact"]) >= findings
    assert difference(ours["close"], theirs["close"]) <= tolerance
