"""`opweld.ort` beside the real onnxruntime."""

import numpy as np
import onnxruntime
import pytest

import opweld
from benchmarks import workloads
from opweld import ort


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
