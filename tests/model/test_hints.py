"""Shape hints steer the compiler, and never restrict a call."""

import pickle

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import opweld
from opweld import ort
from opweld.cli.commands import app
from opweld.dtypes import f32, i64
from opweld.formats.common.usual_sizes import usual_sizes
from tests.support.harness import onnx_model

RANDOM = np.random.default_rng(0)
FILTERS = RANDOM.standard_normal((32, 32, 3, 3), np.float32)
TINY, LARGE = {"x": (1, 32, 1, 1)}, {"x": (1, 32, 200, 200)}


@pytest.fixture
def path(tmp_path):
    graph = "(float[n,32,h,w] x) => (float[n,32,h,w] y) { y = Conv<pads=[1,1,1,1]>(x, f) }"
    model = onnx_model(graph, f=FILTERS)
    for axis in model.graph.input[0].type.tensor_type.shape.dim[2:]:
        axis.denotation = "DATA_FEATURE"
    onnx.save(model, tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def uses_winograd(model):
    return "winograd" in model.report()


@pytest.mark.parametrize(
    "tiny", [TINY, {"h": 1, "w": np.int64(1)}, {"x": [None, None, 1, None], "w": 1}]
)
def test_hints_choose_the_method_and_other_sizes_still_work(path, tiny):
    direct, transformed = (opweld.load(path, hints=each) for each in (tiny, LARGE))
    assert uses_winograd(transformed) and not uses_winograd(direct)
    feeds = {"x": RANDOM.standard_normal((3, 32, 9, 14), np.float32)}
    np.testing.assert_allclose(direct.run(feeds)["y"], transformed.run(feeds)["y"], atol=1e-3)
    assert not uses_winograd(pickle.loads(pickle.dumps(direct)))
    assert uses_winograd(opweld.load(path))


@pytest.mark.parametrize(
    ("hints", "message"),
    [
        ({"hieght": 3}, 'fits no input or named size; there are "x", "h", "n", "w"'),
        ({"x": (1, 32, 8)}, "but its shape is"),
        ({"x": (1, 3, 8, 8)}, "but its shape is"),
        ({"h": 0}, "positive size"),
        ({"h": 2.5}, "positive size"),
        ({"x": "1x32x8x8"}, "positive size"),
        ([("h", 1)], "must map names"),
    ],
)
def test_a_hint_that_fits_nothing_is_refused(path, hints, message):
    with pytest.raises(opweld.Error, match=message):
        opweld.load(path, hints=hints)


@pytest.mark.parametrize(
    ("kind", "names"), [("name", ["h", "w", "unused"]), ("denotation", ["Data_Feature", "unused"])]
)
def test_free_dimension_overrides_are_hints(path, kind, names):
    options = ort.SessionOptions()
    for name in names:
        getattr(options, f"add_free_dimension_override_by_{kind}")(name, 1)
    session = ort.InferenceSession(path, options)
    assert not uses_winograd(session._opweld)
    assert session.run(None, {"x": np.ones((1, 32, 2, 5), np.float32)})[0].shape == (1, 32, 2, 5)


def test_a_pack_keeps_its_hints(path, tmp_path, compiles):
    pack = str(tmp_path / "pack")
    for arguments in ([str(path), "--hint", "x=1x32x1x1"], [pack]):
        assert CliRunner().invoke(app, ["compile", *arguments, "-o", pack]).exit_code == 0
        compiles.clear()
        assert not uses_winograd(opweld.load(pack)) and not compiles
    assert uses_winograd(opweld.load(pack, hints=LARGE))


@pytest.mark.parametrize(
    ("dtype", "shape", "expected"),
    [
        (f32, ["n", 3, None, None], [2, 3, 256, 256]),
        (f32, [1, 1, "samples"], [1, 1, 4096]),
        (f32, ["n", "tokens", 768], [2, 256, 768]),
        (f32, ["n", 0, None, 10**400], [2, 0, 64, 10**400]),
        (f32, [], []),
        (i64, ["n", "tokens"], [2, 64]),
        (i64, ["n"], [2]),
    ],
)
def test_sizes_without_hints_are_guessed_from_the_others(dtype, shape, expected):
    assert usual_sizes(dtype, shape) == expected
