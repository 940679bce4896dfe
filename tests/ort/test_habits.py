"""What onnxruntime lets its callers get away with."""

import numpy as np
import onnxruntime
import pytest

import opweld
from opweld import ort
from tests.support.harness import onnx_model


def model(graph, **weights):
    return onnx_model(graph, **weights).SerializeToString()


def floats(*values):
    return np.array(values, np.float32)


SCALED = model("(float[n] x, float k) => (float[n] y, float z) { y = Mul(x, k) z = Neg(k) }")
FEED = {"x": floats(1, 2), "k": np.array(3, np.float32)}
COUNTED = model(
    "(int64 n) => (int64[?] y) { y = Range(zero, n, one) }", zero=np.int64(0), one=np.int64(1)
)
CHOSEN = model("""(bool c, float[n] x) => (float[n] y) {
    y = If(c) <then_branch = a () => (float[n] p) { p = Neg(x) },
               else_branch = b () => (float[n] q) { q = Abs(x) }>
}""")
CAST = model("(int64[n] i, bool[m] b) => (int64[n] y, bool[m] z) { y = Neg(i) z = Not(b) }")


def agree(use):
    ours, theirs = ([(x.dtype, x.shape, x.tolist()) for x in use(m)] for m in (ort, onnxruntime))
    assert ours and ours == theirs


@pytest.mark.parametrize(
    ("source", "feed"),
    [
        *((SCALED, FEED | {"k": k}) for k in (floats(3), floats([3]), floats(3, 4), [3.0])),
        (COUNTED, {"n": np.array([3])}),
        (CHOSEN, {"c": np.array([True]), "x": floats(1)}),
        (CAST, {"i": [1.5, 2.0], "b": [1, 0, 2]}),
    ],
)
def test_inputs(source, feed):
    agree(lambda module: module.InferenceSession(source).run(None, feed))


def test_a_model_takes_one_element_for_a_scalar_but_no_more():
    loaded = opweld.load(SCALED)
    assert loaded.run(FEED | {"k": floats(3)})["y"].tolist() == [3, 6]
    assert loaded.run(FEED)["z"].shape == ()
    with pytest.raises(opweld.Error, match='input "k" has rank 1'):
        loaded.run(FEED | {"k": floats(3, 4)})


@pytest.mark.parametrize("count", [-1, -5, True, np.int64(2)])
def test_thread_counts(count):
    def use(module):
        options = module.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = count
        return module.InferenceSession(SCALED, options).run(None, FEED)

    agree(use)


def test_other_ways_to_make_and_call_a_session():
    agree(lambda m: m.InferenceSession(SCALED, provider_options=[{}]).run(None, FEED))
    agree(lambda m: m.InferenceSession(SCALED).run((name for name in "zy"), FEED))
    agree(lambda m: m.InferenceSession(SCALED)._sess.run(["y"], FEED, None))


def test_a_scalar_output_is_bound_to_one_element():
    def use(module):
        session, z = module.InferenceSession(SCALED), floats(0)
        binding = session.io_binding()
        for name, x in FEED.items():
            binding.bind_cpu_input(name, x)
        binding.bind_output("z", "cpu", 0, np.float32, [1], z.ctypes.data)
        session.run_with_iobinding(binding)
        return [z]

    agree(use)
