"""A run never mixes what an input held at the plan with what it holds now."""

import shutil

import numpy as np
import onnx
import pytest

import opweld
from opweld import Error, ort
from tests.support.c_interface import Export
from tests.support.harness import onnx_model

X = np.arange(8, dtype=np.float32)
WINDOW = "(float[8] x, int64[1] p) => (float[?] y) { q = Add(p, one) y = Slice(x, p, q) }"
TWICE = "(float[n] x) => (float[n] y) { y = Add(x, x) }"
STALE = 'input "p" decides a size, and has changed from 1 to 3 since the plan'


def proto(graph):
    return onnx_model(graph, one=np.array([1]))


def load(graph):
    return opweld.load(proto(graph).SerializeToString())


def test_a_changed_size_is_refused_until_it_is_planned_or_changed_back():
    model, p = load(WINDOW), np.array([1])
    executor = model.plan({"x": X, "p": p})
    p += 2
    with pytest.raises(Error, match=STALE):
        executor.run()
    with pytest.raises(Error, match=STALE), opweld.Stream() as stream:
        executor.run(stream=stream)
    assert model.plan({"x": X, "p": p}).run()["y"].tolist() == [3]
    p -= 2
    assert executor.run()["y"].tolist() == [1]


def test_a_refused_run_writes_nothing():
    graph = """(float[8] x, int64[2] p) => (float[8] z, float[?,?] y) {
        z = Neg(x) y = Reshape(x, p)
    }"""
    memory = np.array([2, 0, 4, 0])
    executor = load(graph).plan({"x": X, "p": memory[::2]})
    executor.outputs["z"][:] = memory[1] = 7
    memory[2] = 5
    with pytest.raises(Error, match="from 4 to 5"):
        executor.run()
    assert executor.outputs["z"].tolist() == [7] * 8
    memory[2] = 4
    assert executor.run()["y"].shape == (2, 4)


def test_a_size_that_earlier_work_on_the_stream_changes():
    p = np.array([1])
    writer = load("(int64[1] a) => (int64[1] b) { b = Add(a, one) }").plan({"a": [2]})
    writer.rebind(outputs={"b": p})
    reader = load(WINDOW).plan({"x": X, "p": p})
    with pytest.raises(Error, match=STALE), opweld.Stream() as stream:
        writer.run(stream=stream)
        reader.run(stream=stream)


def test_an_input_that_selects_the_variant():
    graph = "(float[2,4] x, int64[1] p) => (float[] y) { y = ReduceSum<keepdims=0>(x, p) }"
    executor = load(graph).plan({"x": X.reshape(2, 4), "p": (p := np.array([1]))})
    assert executor.run()["y"].tolist() == [6, 22]
    p[0] = 0
    with pytest.raises(Error, match="new plan"):
        executor.run()


def test_an_io_binding_follows_the_change():
    session, p = ort.InferenceSession(proto(WINDOW).SerializeToString()), np.array([0])
    binding = session.io_binding()
    binding.bind_cpu_input("x", X), binding.bind_cpu_input("p", p), binding.bind_output("y")
    for p[0] in (1, 3):
        session.run_with_iobinding(binding)
        assert binding.copy_outputs_to_cpu()[0].tolist() == [p[0]]


@pytest.mark.skipif(not shutil.which("cc"), reason="it needs a C compiler")
def test_the_c_interface_refuses_it(tmp_path):
    onnx.save(proto(WINDOW), tmp_path / "m.onnx")
    net, p = Export(tmp_path, tmp_path / "m.onnx").loaded(), np.array([1])
    executor, workspace = net.plan(X, p, None)
    net.run(executor, workspace)
    p += 2
    with pytest.raises(Error, match=STALE):
        net.run(executor, workspace)
    net.call("DestroyExecutor", executor)


@pytest.mark.parametrize(
    "make",
    [
        lambda: [0.0, 0.0],
        lambda: np.zeros(2, np.dtype(np.float32).newbyteorder()),
        lambda: np.zeros(9, np.uint8)[1:].view(np.float32),
    ],
    ids=["list", "byte-swapped", "misaligned"],
)
def test_an_input_that_needs_converting_is_read_anew(make):
    executor = load(TWICE).plan({"x": (x := make())})
    outputs = executor.outputs
    x[0] = 3
    assert executor.run() is outputs and outputs["y"].tolist() == [6, 0]
    x[1] = 4
    with opweld.Stream() as stream:
        executor.run(stream=stream)
    assert outputs["y"].tolist() == [6, 8]
