"""Real models against ONNX Runtime. They are downloaded once, into a cache."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import opweld
from benchmarks import workloads
from opweld.cli.engines import difference, onnx_runtime

TOLERANCE = 1e-4


def pair(path):
    return opweld.load(path, threads=2), onnx_runtime(path, 2)


def assert_agree(engines, feeds):
    ours, theirs = engines
    outputs = ours.run(feeds)
    assert difference(list(outputs.values()), theirs(feeds)) <= TOLERANCE
    return outputs


@pytest.fixture(scope="module")
def minilm():
    return pair(workloads.minilm())


@pytest.mark.parametrize(
    ("batch", "length"), [(1, 1), (1, 16), (1, 128), (3, 37), (16, 20), (2, 512)]
)
def test_minilm(minilm, batch, length):
    assert_agree(minilm, workloads.tokens(batch, length))


def test_minilm_layers_are_recognised(minilm):
    assert "13 layer_norm, 6 attention, 6 gelu" in minilm[0].report()


def test_unseen_lengths_compile_nothing(minilm, compiles):
    for length in range(2, 102):
        assert_agree(minilm, workloads.tokens(1, length))
    assert len(compiles) == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"attention_mask": None}, 'input "attention_mask" is missing'),
        ({"input_ids": np.ones((1, 4), np.float32)}, '"input_ids" has dtype float32, but .* int64'),
        ({"token_type_ids": np.zeros(4, np.int64)}, '"token_type_ids" has rank 1'),
        ({"attention_mask": np.ones((1, 5), np.int64)}, '"attention_mask" has size 5 on axis 1'),
        (
            {"input_ids": [[1, 2, 30522, 3]]},
            '(?s)index 30522 is out of range for size 30522.*"input_ids"',
        ),
        (
            {"token_type_ids": [[0, 0, -3, 0]]},
            '(?s)index -3 is out of range for size 2.*"token_type_ids"',
        ),
        (workloads.tokens(1, 513), "sizes 512 and 513 do not broadcast"),
    ],
)
def test_minilm_names_a_bad_input_and_works_afterwards(minilm, change, message):
    feeds = {k: v for k, v in (workloads.tokens(1, 4) | change).items() if v is not None}
    with pytest.raises(opweld.Error, match=message):
        minilm[0].run(feeds)
    assert_agree(minilm, workloads.tokens(1, 4))


def test_resnet():
    engines = pair(workloads.resnet())
    for batch in (1, 2, 5):
        assert_agree(engines, {"pixel_values": workloads.noise(batch, 3, 224, 224)})


@pytest.mark.parametrize("rate", [8000, 16000])
@pytest.mark.parametrize(("batch", "extra"), [(1, 0), (2, 0), (7, 0), (1, 100)])
def test_silero_over_a_stream(rate, batch, extra):
    """The probabilities are judged as one series: ONNX Runtime's sigmoid is inexact near 0."""
    ours, theirs = pair(workloads.silero())
    feeds, series = workloads.audio(batch, rate), []
    for step in range(8):
        feeds["input"] = workloads.noise(batch, 576 * rate // 16000 + extra, seed=step) * 0.1
        (speech, state), (their_speech, their_state) = ours.run(feeds).values(), theirs(feeds)
        assert difference([state], [their_state]) <= TOLERANCE
        series.append((speech, their_speech))
        feeds["state"] = state
    our_series, their_series = np.stack(series, axis=1)
    assert difference([our_series], [their_series]) <= TOLERANCE


def test_models_are_right_with_every_optional_pass_off():
    for path, feeds in (
        (workloads.silero(), workloads.audio()),
        (workloads.minilm(), workloads.tokens(2, 9)),
    ):
        assert_agree((opweld.load(path, optimise=False), onnx_runtime(path, 2)), feeds)


OTHERS = [w for w in workloads.WORKLOADS if w.name.startswith(("Magika", "PP-OCR", "Piper"))]


@pytest.mark.parametrize("workload", OTHERS, ids=lambda workload: workload.name)
def test_workload(workload):
    assert_agree(pair(workload.model()), workload.inputs())


def test_int8_is_as_near_to_the_float_model_as_onnx_runtime_is():
    ours, theirs = pair(workloads.minilm("model_quantized.onnx"))
    assert "dot_matmul" in ours.report()
    sentences = [workloads.tokens(*shape) for shape in ((1, 128), (3, 37), (8, 16))]
    exact = list(map(onnx_runtime(workloads.minilm(), 2), sentences))
    our_error, their_error = (
        np.mean(
            [workloads.distance(run(feeds), y) for feeds, y in zip(sentences, exact, strict=True)]
        )
        for run in (lambda feeds: list(ours.run(feeds).values()), theirs)
    )
    assert our_error <= 1.1 * their_error


LIGHT = sorted((Path(onnx.__file__).parent / "backend/test/data/light").glob("*.onnx"))


@pytest.mark.parametrize("path", LIGHT, ids=lambda path: path.stem)
def test_light_network(path, exhaustive, tmp_path):
    """Their weights are all alike, and so are the classes. So the features are compared too."""
    if not exhaustive and path.stem not in (
        "light_squeezenet",
        "light_shufflenet",
        "light_inception_v1",
    ):
        pytest.skip("only with --exhaustive")
    model = onnx.load(path)
    features = model.graph.node[-1].input[0]
    model.graph.output.append(onnx.ValueInfoProto(name=features))
    onnx.save(model, tmp_path / "light.onnx")
    engines = pair(tmp_path / "light.onnx")
    (image,) = engines[0].inputs
    assert_agree(engines, {image.name: workloads.noise(*image.shape)})


def test_a_decoder_takes_32_steps_from_an_empty_cache_with_one_compile(compiles):
    ours, theirs = pair(workloads.decoder())
    compiles.clear()
    token, cache = np.array([[5, 9, 2]] * 2), [np.zeros((2, 2, 0, 16), np.float32)] * 4
    for _ in range(32):
        mask = np.ones((2, cache[0].shape[2] + token.shape[1]), np.int64)
        feeds = dict(zip((info.name for info in ours.inputs), [token, mask, *cache], strict=True))
        logits, *cache = assert_agree((ours, theirs), feeds).values()
        token = logits[:, -1:].argmax(-1)
    assert cache[0].shape[2] == 34 and not compiles


def test_a_model_by_its_name_on_the_hub(minilm):
    model, feeds = (
        opweld.load("hf:Xenova/all-MiniLM-L6-v2/onnx/model.onnx", 2),
        workloads.tokens(1, 5),
    )
    np.testing.assert_equal(model.run(feeds), minilm[0].run(feeds))
