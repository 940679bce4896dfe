"""`opweld tune`. The clock is made up, so that the winners are known."""

from collections import Counter
from fractions import Fraction

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import opweld
from opweld.cli import timing, tuning
from opweld.cli.commands import app
from tests.support.harness import onnx_model

RANDOM = np.random.default_rng(0)
FEEDS = {"x": RANDOM.standard_normal((70, 300), np.float32)}


@pytest.fixture
def path(tmp_path, monkeypatch):
    """A model whose kernels seem faster the more that their tunables are scaled up."""

    class Candidate(tuning._Candidate):
        def __init__(self, build, factors):
            self.factors = factors
            super().__init__(build, factors)

        def times(self):
            scales = {kernel: max(each.values()) for kernel, each in self.factors.items()}
            return Counter({kernel: 1 / scales.get(kernel, 1) for kernel in super().times()})

    def alternate(calls, rounds):
        return {name: timing.Timing(1 if name == "tuned" else 2, 0) for name in calls}

    monkeypatch.setattr(tuning, "_Candidate", Candidate)
    monkeypatch.setattr(tuning, "_FACTORS", (Fraction(1, 8), Fraction(8)))
    monkeypatch.setattr(tuning, "_SECONDS", 0)
    monkeypatch.setattr(timing, "alternate", alternate)
    monkeypatch.setenv("OPWELD_CACHE_DIR", str(tmp_path / "cache"))
    graph = "(float[n,300] x) => (float[n,500] y) { h = MatMul(x, w) y = Softmax(h) }"
    model = onnx_model(graph, w=RANDOM.standard_normal((300, 500), np.float32))
    onnx.save(model, tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output


@pytest.mark.parametrize("target", [None, "native"])
def test_later_loads_get_the_winners_and_the_same_bits(path, tmp_path, compiles, target):
    if target:
        command("compile", path, "-o", path := tmp_path / "pack", "--target", target)
    before = opweld.load(path)
    printed = command("tune", path, "--shape", "x=64x300")
    assert "x 1/8: 0 of" in printed and "x 8: 0 of" not in printed
    assert f"stored the tuned program in {path if target else tmp_path / 'cache'}" in printed
    compiles.clear()
    after = opweld.load(path)
    assert "tuned:" in after.report() and "tuned:" not in before.report() and not compiles
    assert after.run(FEEDS)["y"].tobytes() == before.run(FEEDS)["y"].tobytes()


def test_a_pack_for_another_machine_is_refused(path, tmp_path):
    command("compile", path, "-o", pack := tmp_path / "pack", "--target", "aarch64-windows")
    with pytest.warns(UserWarning), pytest.raises(opweld.Error, match="cannot tune"):
        command("tune", pack)
