"""PaddleOCR's own models, if OPWELD_PADDLE_MODELS names a folder of them. See docs/paddle.md."""

import os
from pathlib import Path

import numpy as np
import pytest

from benchmarks.paddle import paddle_inference
from benchmarks.paddle_models import PUBLISHED, pictures, with_weights, write_weights
from opweld.formats.paddle.reader import parse
from opweld.formats.paddle.weights import read_weights
from tests.support.paddle_harness import assert_matches, converted, native

MODELS = os.environ.get("OPWELD_PADDLE_MODELS")
pytestmark = pytest.mark.skipif(not MODELS, reason="OPWELD_PADDLE_MODELS is not set")


def checked_answers(folder, *sizes):
    paddle = paddle_inference(folder, threads=1, onednn=False)
    answered = [(feeds := pictures(*size), paddle(feeds)) for size in sizes]
    assert_matches(native(folder), answered)
    assert_matches(converted(folder), answered)
    return [outputs for _, outputs in answered]


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_model_gives_paddles_answers(tmp_path, name):
    folder, model = with_weights(Path(MODELS, name), tmp_path / name), PUBLISHED[name]
    for outputs in checked_answers(folder, model.usual, model.other):
        assert all(np.ptp(output) > output.max() / 10 for output in outputs)


def test_slanet_leaves_its_loop_early(tmp_path):
    """The best token's lead over another grows with the steps. The end token wins by that lead."""
    folder, size, end = with_weights(Path(MODELS, "slanet_json"), tmp_path / "m"), (1, 488, 488), 49
    _, (scores,) = paddle_inference(folder, threads=1, onednn=False)(pictures(*size))
    best = scores[8].argmax()
    leads = np.log(scores[:, [best]] / scores)
    at_first, later = leads[:4].max(0), leads[8]
    other = (later - at_first).argmax()

    graph = folder / "inference.json"
    stored = read_weights(graph, parse(graph).parameters)
    weights = {name: array.copy() for name, array in stored.items()}
    for last_layer in (weights["linear_4.w_0"].T, weights["linear_4.b_0"]):
        last_layer[end] = 2 * last_layer[best] - last_layer[other]
    weights["linear_4.b_0"][end] -= (at_first + later)[other] / 2
    write_weights(folder / "inference.pdiparams", weights)

    ((_, (shorter,)),) = checked_answers(folder, size)
    print(f"{len(shorter)} steps")
    assert 3 < len(shorter) < len(scores) == 501
