"""The disk cache saves compiling, and never gives a stale or damaged program."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

import opweld
from tests.harness import onnx_model

SCALE = "(float[n] x) => (float[n] y) { y = Mul(x, w) }"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OPWELD_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def save(folder, factor, external=False):
    (folder / "weights").unlink(missing_ok=True)
    model = onnx_model(SCALE, w=np.full(500, factor, np.float32))
    onnx.save(model, folder / "m.onnx", save_as_external_data=external, location="weights")
    return folder / "m.onnx"


def factor_of(path):
    return opweld.load(path).run({"x": np.ones(500, np.float32)})["y"][0]


def test_a_second_load_compiles_nothing(tmp_path, compiles):
    path = save(tmp_path, 2)
    assert factor_of(path) == 2 and compiles
    compiles.clear()
    assert factor_of(path) == 2 and not compiles


def test_a_warm_start_imports_neither_onnx_nor_the_compiler(tmp_path):
    path = save(tmp_path, 3, external=True)
    factor_of(path)
    script = f"""
import sys, opweld
assert not {{"numpy", "llvmlite"}} & set(sys.modules)
print(opweld.load({str(path)!r}).run({{"x": [1] * 500}})["y"][0])
print({{"onnx", "ml_dtypes", "rich", "opweld.ir", "opweld.compiler"}} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "3.0\nset()\n"


@pytest.mark.parametrize("external", [False, True])
def test_new_weights_are_noticed(tmp_path, external):
    assert [factor_of(save(tmp_path, factor, external)) for factor in (2, 3, 2)] == [2, 3, 2]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:-200] + bytes(200),
        lambda data: data[:12] + b"\xff" + data[13:],
    ],
)
def test_a_damaged_entry_is_rebuilt(tmp_path, cache, damage):
    path = save(tmp_path, 2)
    factor_of(path)
    (image,) = cache.glob("*.image")
    image.write_bytes(damage(image.read_bytes()))
    assert factor_of(path) == 2


def test_an_unusable_cache_costs_only_time(tmp_path, cache):
    cache.write_text("a file, not a folder")
    assert factor_of(save(tmp_path, 2)) == 2
