"""What is loaded and dropped gives its memory back."""

import ctypes
import gc
import sys

import numpy as np
import pytest

import opweld
from opweld import ort
from opweld.backend import codegen
from opweld.backend.target import host
from tests.support.harness import onnx_model

LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None
pytestmark = pytest.mark.skipif(not hasattr(LIBC, "mallinfo2"), reason="it asks glibc")

X = {"x": np.ones((1, 8), np.float32)}
GRAPH = "(float[?,?] x) => (float[?,?] y) { h = Concat<axis=0>(x, x) y = Relu(h) }"
MODEL = onnx_model(GRAPH).SerializeToString()


class Counts(ctypes.Structure):
    _fields_ = (("before", ctypes.c_size_t * 7), ("in_use", ctypes.c_size_t * 3))


def growth(work, times):
    """For each time: the bytes from malloc, and Python's own blocks."""

    def after(times):
        for _ in range(times):
            work()
        gc.collect()
        sys._clear_type_cache()  # which holds a few thousand names
        return np.array([LIBC.mallinfo2().in_use[0], sys.getallocatedblocks()])

    LIBC.mallinfo2.restype = Counts
    before = after(5)
    return (after(times) - before) / times


@pytest.mark.parametrize(
    "use", [lambda: opweld.load(MODEL).run(X), lambda: ort.InferenceSession(MODEL).run(None, X)]
)
def test_warm_loads(use):
    assert (growth(use, 100) < (2000, 10)).all()


def test_cold_loads(tmp_path, monkeypatch):
    monkeypatch.setenv("OPWELD_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("OPWELD_CACHE_SIZE", "0")
    assert (growth(lambda: opweld.load(MODEL).run(X), 40) < (4000, 10)).all()


def test_compiling_a_kernel():
    """llvmlite itself loses 1.5 kB with each pass builder."""
    source = "define i32 @f(i32 %a) { ret i32 %a }"
    assert growth(lambda: codegen.object_code(source, host(), optimise=True), 100)[0] < 3000
