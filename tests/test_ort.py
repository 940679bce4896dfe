"""`opweld.ort` beside the real onnxruntime."""

import queue

import numpy as np
import onnx
import onnxruntime
import pytest

import opweld
from benchmarks import workloads
from opweld import ort
from tests.harness import onnx_model


def described(arguments):
    return [(each.name, each.type, each.shape) for each in arguments]


@pytest.mark.parametrize(
    ("model", "method"),
    [
        (workloads.minilm, "get_inputs"),
        (workloads.minilm, "get_outputs"),
        (workloads.silero, "get_inputs"),
    ],
)
def test_inputs_and_outputs_are_described_alike(model, method):
    ours, theirs = (module.InferenceSession(str(model())) for module in (ort, onnxruntime))
    assert described(getattr(ours, method)()) == described(getattr(theirs, method)())


@pytest.mark.parametrize("names", [None, [], ["stateN"], ["stateN", "output"]])
@pytest.mark.parametrize("form", [str, lambda path: path, lambda path: path.read_bytes()])
def test_the_same_program_gives_the_same_results(names, form):
    def program(module):
        options = module.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.graph_optimization_level = module.GraphOptimizationLevel.ORT_ENABLE_ALL
        session = module.InferenceSession(
            form(workloads.silero()), sess_options=options, providers=["CPUExecutionProvider"]
        )
        return session.run(names, workloads.audio())

    for ours, theirs in zip(program(ort), program(onnxruntime), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5, strict=True)


def test_an_unknown_provider_warns_and_an_unknown_output_is_an_error():
    with pytest.warns(UserWarning, match="no CUDAExecutionProvider"):
        session = ort.InferenceSession(
            workloads.silero(), providers=[("CUDAExecutionProvider", {})]
        )
    with pytest.raises(
        opweld.Error, match=r'no output "speech" \(the model gives "output", "stateN"'
    ):
        session.run(["speech"], workloads.audio())


@pytest.fixture(params=[ort, onnxruntime], ids=["opweld", "onnxruntime"])
def module(request):
    """What follows holds for both."""
    return request.param


@pytest.fixture
def path(tmp_path):
    graph = "(float[batch,2] x, float shift, float[2] w) => (float[rows,2] y) { z = Mul(x, w) y = Add(z, shift) }"
    model = onnx_model(graph, w=np.float32([1, 10]))
    model.producer_name, model.model_version, model.doc_string = "tests", 7, "about"
    onnx.helper.set_model_props(model, {"labels": "a\nb"})
    onnx.save(model, tmp_path / "m.onnx")
    return str(tmp_path / "m.onnx")


X, SHIFT, Y = np.float32([[1, 2], [3, 4]]), np.array(1, np.float32), [[2, 21], [4, 41]]


def test_a_subclass_and_what_it_can_ask(module, path):
    class Session(module.InferenceSession):
        def __init__(self, name):
            super().__init__(name, providers=[("CPUExecutionProvider", {})])

    for session in (Session(path), Session(path)):  # the second is from the cache
        session.set_providers(["CPUExecutionProvider"])
        assert session.get_providers() == session._providers == ["CPUExecutionProvider"]
        assert (
            session.get_provider_options()
            == session._provider_options
            == {"CPUExecutionProvider": {}}
        )
        assert session._model_path == path
        meta = session.get_modelmeta()
        assert (meta.producer_name, meta.version, meta.description, meta.graph_name) == (
            "tests",
            7,
            "about",
            "g",
        )
        assert meta.custom_metadata_map == {"labels": "a\nb"}
        assert described(session.get_inputs()) == [
            ("x", "tensor(float)", ["batch", 2]),
            ("shift", "tensor(float)", []),
        ]
        assert described(session.get_outputs()) == [("y", "tensor(float)", ["rows", 2])]
        assert described(session.get_overridable_initializers()) == [("w", "tensor(float)", [2])]
    assert (
        module.get_device() == "CPU"
        and module.get_available_providers()[-1] == "CPUExecutionProvider"
    )


@pytest.mark.parametrize("x", [X.tolist(), np.asfortranarray(X), X.repeat(2, 1)[:, ::2]])
def test_inputs_of_any_form_give_fresh_and_writable_outputs(module, path, x):
    session, feeds = module.InferenceSession(path), {"x": x, "shift": SHIFT}
    (first,), (second,) = session.run(None, feeds), session.run(["y"], feeds, module.RunOptions())
    first[...] = 0
    assert second.tolist() == Y


def test_run_async(module, path):
    options, done = module.SessionOptions(), queue.Queue()
    options.intra_op_num_threads = 2
    session = module.InferenceSession(path, options)
    session.run_async(None, {"x": X, "shift": SHIFT}, lambda *given: done.put(given), "mine")
    (y,), data, error = done.get(timeout=60)
    assert (y.tolist(), data, error) == (Y, "mine", "")
    session.run_async(None, {"x": X[0], "shift": SHIFT}, lambda *given: done.put(given), None)
    assert "rank" in done.get(timeout=60)[2]


def test_binding_and_values(module, path):
    session, value = module.InferenceSession(path), module.OrtValue.ortvalue_from_numpy(X.copy())
    assert (value.shape(), value.data_type(), value.device_name(), value.element_type()) == (
        [2, 2],
        "tensor(float)",
        "cpu",
        1,
    )
    feeds = {"x": value, "shift": module.OrtValue.ortvalue_from_numpy(SHIFT)}
    assert (
        session.run_with_ort_values(["y"], feeds)[0].numpy().tolist()
        == session.run(None, feeds)[0].tolist()
        == Y
    )
    binding, y = session.io_binding(), np.zeros((2, 2), np.float32)
    binding.bind_input("x", "cpu", 0, np.float32, value.shape(), value.data_ptr())
    binding.bind_cpu_input("shift", SHIFT)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert binding.copy_outputs_to_cpu()[0].tolist() == Y
    value.update_inplace(X * 0)
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    session.run_with_iobinding(binding)
    assert y.tolist() == binding.get_outputs()[0].numpy().tolist() == [[1, 1]] * 2


def test_errors_have_the_same_names(module, path, tmp_path):
    def kind(call, *arguments):
        with pytest.raises(Exception) as caught:
            call(*arguments)
        return {each.__name__ for each in type(caught.value).__mro__}

    run, stopped = module.InferenceSession(path).run, module.RunOptions()
    stopped.terminate = True
    assert "ValueError" in kind(run, None, {"x": X})
    assert "InvalidArgument" in kind(run, None, {"x": X.astype(int), "shift": SHIFT})
    assert "Fail" in kind(run, None, {"x": X, "shift": SHIFT}, stopped)
    assert "NoSuchFile" in kind(module.InferenceSession, tmp_path / "absent.onnx")
    assert "InvalidProtobuf" in kind(module.InferenceSession, b"<html>")


def test_installing_after_the_real_one_is_an_error():
    with pytest.raises(opweld.Error, match="already imported"):
        ort.install()
