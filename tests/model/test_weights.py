"""Large weights stay in their file until they are prepared, and are then mapped from the cache."""

import errno
import os
import shutil
import sys
from itertools import count
from pathlib import Path

import numpy as np
import onnx
import pytest

import opweld
from opweld.compiler import weights
from opweld.compiler.driver import Compilation
from opweld.formats.reading import read_model
from opweld.ir.lazy import FileArray
from opweld.runtime import image
from opweld.store import hashing
from tests.support.harness import onnx_model

LAYERS = """(float[n,130] x, int64[n] i) => (y) {
    e = Gather(table, i) h = Add(x, e)
    p = MatMul(h, a) q = MatMul(p, b) t = Transpose(a) r = MatMul(q, t) y = MatMul(r, c)
}"""
FEEDS = {"x": np.arange(260, dtype=np.float32).reshape(2, 130) % 3, "i": np.array([129, 0])}
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OPWELD_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(image, "_WORTH_MAPPING", 0)
    monkeypatch.setattr(image.pages, "HUGE_PAGE", 1 << 16)
    return tmp_path / "cache"


def save(path, seed=0, external=False):
    """Returns the exact result for `FEEDS`."""
    table, a, b, c = np.random.default_rng(seed).integers(-1, 2, (4, 130, 130)).astype(np.float32)
    model = onnx_model(LAYERS, table=table, a=a, b=b, c=c)
    onnx.save(model, path, save_as_external_data=external, location=f"{path.name}.data")
    return (FEEDS["x"] + table[FEEDS["i"]]) @ a @ b @ a.T @ c


def gives(model, expected):
    return np.array_equal(model.run(FEEDS)["y"], expected)


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("batch", [1, 140_000, 10**9])
def test_batches_of_any_size_prepare_the_same(tmp_path, monkeypatch, external, batch):
    monkeypatch.setattr(weights, "_BATCH_BYTES", batch)
    expected = save(path := tmp_path / "m.onnx", external=external)
    constants = read_model(path, {}, lazily=True).module.walk()
    assert sum(isinstance(op.attributes.get("value"), FileArray) for op in constants) == 4
    assert gives(opweld.load(path), expected) and gives(opweld.load(path), expected)
    monkeypatch.setenv("OPWELD_CACHE_DIR", str(tmp_path / "other"))
    monkeypatch.setenv("OPWELD_CACHE_SIZE", "0")
    assert gives(opweld.load(path), expected)


@pytest.mark.parametrize("writes", [0, 2, None])
def test_a_disk_that_fills_up_costs_only_the_entry(tmp_path, cache, monkeypatch, writes):
    def limited(writer, page):
        if next(calls) == writes:
            full()
        write(writer, page)

    def full(*_):
        raise OSError(errno.ENOSPC, "no space")

    expected, calls, write = save(path := tmp_path / "m.onnx"), count(), image.ImageWriter._write
    monkeypatch.setattr(image.ImageWriter, "_write", limited)
    monkeypatch.setattr(image.ImageWriter, "finish", full)
    assert gives(opweld.load(path), expected)
    assert not [*cache.glob("*.image"), *cache.glob("*.partial")]


def test_large_external_data_is_hashed_early_and_never_stale(tmp_path, monkeypatch):
    monkeypatch.setattr(hashing, "_SPAN", hashing._BLOCK)
    for seed in range(2):
        (tmp_path / "m.onnx.data").unlink(missing_ok=True)
        expected = save(path := tmp_path / "m.onnx", seed, external=True)
        assert hashing.is_new(tmp_path / "m.onnx.data")
        assert gives(opweld.load(path), expected) and gives(opweld.load(path), expected)


def test_a_module_that_was_read_needs_its_file_no_more(tmp_path):
    expected = save(path := tmp_path / "m.onnx")
    module = opweld.read(path)
    path.write_bytes(b"")
    assert gives(opweld.load(module), expected)


@on_linux
def test_mapped_weights_outlast_the_cache_and_the_models_file(tmp_path, cache):
    expected = save(path := tmp_path / "m.onnx")
    cold, warm = opweld.load(path), opweld.load(path)
    (entry,) = cache.glob("*.image")
    assert Path("/proc/self/maps").read_text().count(str(entry)) == 2
    shutil.rmtree(cache)
    assert gives(opweld.load(path), expected)
    other = save(path, seed=1)
    assert gives(opweld.load(path), other) and gives(cold, expected) and gives(warm, expected)


@pytest.mark.parametrize("where", [0, 100_000, 250_000, -100, -1])
def test_one_wrong_bit_in_a_mapped_entry_is_caught(tmp_path, cache, where):
    save(path := tmp_path / "m.onnx")
    opweld.load(path)
    (entry,) = cache.glob("*.image")
    assert image.Image.from_file(entry)
    data = bytearray(entry.read_bytes())
    data[where] ^= 1
    entry.write_bytes(data)
    assert image.Image.from_file(entry) is None


@pytest.mark.parametrize("meddling", ["cut short", "changed and changed back"])
def test_a_file_that_changes_before_its_weights_are_read(tmp_path, monkeypatch, meddling):
    def meddled(compilation):
        monkeypatch.setattr(Compilation, "finish", finish)
        path.write_bytes(b"") if meddling == "cut short" else save(path, seed=1)
        try:
            return finish(compilation)
        finally:
            save(path)

    expected, finish = save(path := tmp_path / "m.onnx"), Compilation.finish
    os.utime(path, (0, 0))
    monkeypatch.setattr(Compilation, "finish", meddled)
    assert gives(opweld.load(path), expected) and gives(opweld.load(path), expected)


def test_every_span_of_a_remembered_file_is_checked(tmp_path):
    (path := tmp_path / "file").write_bytes(bytes(2 * hashing._SPAN + 5))
    data = np.memmap(path, np.uint8, "r+")
    places, hashes = [0, hashing._SPAN, -1], set()
    data[places] = 0  # later writes to these pages move no time stamp
    assert hashing.is_new(path)
    for place in places:
        hashes.add(hashing.content_hash(path))
        assert not hashing.is_new(path)
        data[place] = 1
    assert len({*hashes, hashing.content_hash(path)}) == 4
