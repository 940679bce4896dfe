"""Real clients give the same results under `ort.install()` as on ONNX Runtime."""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from opweld.cli.engines import difference


@pytest.mark.parametrize(
    ("client", "findings"),
    {"rapidocr": 2, "magika": 4, "fastembed": 0, "piper": 2, "silero": 2}.items(),
)
def test_client(client, findings, tmp_path):
    def outcome(engine):
        command = [sys.executable, "-m", "tests.clients", engine, client, tmp_path / engine]
        subprocess.run(command, check=True, cwd=Path(__file__).parents[1])
        return pickle.loads((tmp_path / engine).read_bytes())

    ours, theirs = outcome("opweld"), outcome("onnxruntime")
    assert (ours["engine"], theirs["engine"]) == ("opweld", "onnxruntime")
    assert ours["exact"] == theirs["exact"] and len(ours["exact"]) >= findings
    assert difference(ours["close"], theirs["close"]) <= 1e-3
