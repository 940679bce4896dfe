"""A wheel that is built here runs on each emulated system. `tools/emulate` has the long checks."""

import numpy as np
import onnx
import pytest

from tests.support.harness import onnx_model
from tools.emulate.answers import Case, compare
from tools.emulate.pythons import EmulatedPython
from tools.emulate.systems import SYSTEMS

# Threads, a C function, and an output that the program allocates.
GRAPH = """(float[n,64] x) => (float[n,64] y, int64[2,m] places) {
    h = MatMul(x, w) y = Atan(h) positive = Relu(x) places = NonZero(positive)
}"""


@pytest.mark.parametrize("name", ["windows", "i8mm"])
def test_a_pack_and_a_compile_give_the_same_answers_there(name, tmp_path):
    if lack := SYSTEMS[name].lack():
        pytest.skip(lack)
    w, x = (np.random.default_rng(0).standard_normal((n, 64), np.float32) for n in (64, 200))
    onnx.save(onnx_model(GRAPH, w=w), path := tmp_path / "模型 é.onnx")
    with EmulatedPython(SYSTEMS[name], from_wheel=True) as python:
        results = dict(compare(python, tmp_path, {"small": Case(path, {"x": x}, 1e-5)}))
    assert list(results.values()) == [True, True], results


# A million branches fill qemu's buffer of translated code, while another thread runs from it.
FORKED = """
import ctypes, mmap, os, signal, struct, threading, zlib

def compress():
    while True:
        zlib.compress(os.urandom(2**20))

if not os.fork():
    signal.alarm(100)
    threading.Thread(target=compress).start()
    code = struct.pack("<I", 0x14000001) * 2**20 + struct.pack("<I", 0xD65F03C0)  # b .+4, ret
    pages = mmap.mmap(-1, len(code), mmap.MAP_PRIVATE, mmap.PROT_WRITE | mmap.PROT_EXEC)
    pages.write(code)
    ctypes.CFUNCTYPE(None)(ctypes.addressof(ctypes.c_char.from_buffer(pages)))()
    os._exit(0)
assert os.wait()[1] == 0
"""


def test_a_forked_child_can_have_threads_under_qemu(tmp_path):
    if lack := SYSTEMS["i8mm"].lack():
        pytest.skip(lack)
    with EmulatedPython(SYSTEMS["i8mm"], from_wheel=True) as python:
        assert python.run("-c", FORKED, cwd=tmp_path, timeout=200).returncode == 0
