"""A change to a model's files is noticed, even one that leaves no trace in their time stamps."""

import hashlib
import pickle

import numpy as np
import onnx
import pytest

import opweld
from opweld import Error
from opweld.compiler.driver import Compilation
from opweld.formats import reading
from opweld.store import hashing
from tests.support.harness import onnx_model

LARGEST = """(float[n] x, float b) => (y) {
    m = ReduceMax<keepdims=0>(w) p = Mul(x, m) y = Add(p, b)
}"""
SMALL, LARGE = 400, 300_000  # the second is hashed through a memo, and is not kept in memory


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OPWELD_CACHE_DIR", str(tmp_path / "cache"))


def mapped(folder, size, external=True):
    """A model, and a map of one weight. Its page is dirty already, so writes move no time stamp."""
    weights = np.zeros(size, np.float32)
    weights[-1] = 123.0
    path, model = folder / "m.onnx", onnx_model(LARGEST, w=weights, b=np.float32(0))
    onnx.save(model, path, save_as_external_data=external, location="weights")
    holder = folder / "weights" if external else path
    offset = holder.read_bytes().index(weights[-1].tobytes())
    weight = np.memmap(holder, np.float32, "r+", offset, (1,))
    weight[0] = 2
    return path, weight


def factor(model, **more):
    return model.run({"x": [1], **more})["y"].item()


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_the_cache_follows_a_memory_map(tmp_path, size, external):
    path, weight = mapped(tmp_path, size, external)
    for weight[0] in (2, 3, 2, 4):
        assert factor(opweld.load(path)) == weight[0]


def test_a_large_file_that_is_unchanged_is_not_hashed_again(tmp_path, monkeypatch):
    def counted(*data):
        calls.append(data)
        return sha256(*data)

    (path := tmp_path / "file").write_bytes(data := bytes(range(256)) * 5000)
    calls, sha256 = [], hashlib.sha256
    monkeypatch.setattr(hashlib, "sha256", counted)
    assert {hashing.content_hash(path) for _ in range(3)} == {sha256(data).hexdigest()}
    assert calls.count(()) == 1


def test_variants_and_pickles_of_a_small_model_come_from_what_was_loaded(tmp_path):
    path, weight = mapped(tmp_path, SMALL)
    model = opweld.load(path)
    weight[0] = 3
    assert factor(model, b=10) == 12 and factor(pickle.loads(pickle.dumps(model))) == 2
    assert factor(opweld.load(path), b=10) == 13


def test_a_large_model_says_that_its_file_has_changed(tmp_path):
    path, weight = mapped(tmp_path, LARGE)
    model = opweld.load(path)
    weight[0] = 3
    for use in (lambda: factor(model, b=10), lambda: pickle.dumps(model)):
        with pytest.raises(Error, match="weights has been changed or removed"):
            use()
    assert factor(model) == 2


@pytest.mark.parametrize(
    ("owner", "step", "external", "loaded"),
    [
        (reading, "read_model", False, 3),
        (reading, "read_model", True, None),
        (Compilation, "image", False, 3),
        (Compilation, "image", True, None),
    ],
)
def test_a_change_during_the_first_load(tmp_path, monkeypatch, owner, step, external, loaded):
    def then_changed(*arguments, **options):
        result = original(*arguments, **options)
        weight[0] = 3
        return result

    (path, weight), original = mapped(tmp_path, SMALL, external), getattr(owner, step)
    with monkeypatch.context() as changed:
        changed.setattr(owner, step, then_changed)
        if loaded:
            assert factor(opweld.load(path)) == loaded
        else:
            with pytest.raises(Error, match="weights has been changed while the model was being"):
                opweld.load(path)
    for weight[0] in (3, 2):
        assert factor(opweld.load(path)) == weight[0]
