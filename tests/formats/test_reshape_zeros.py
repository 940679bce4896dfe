"""A size that turns out to be 0 in a reshape, which then copies the input's."""

import itertools

import numpy as np
import onnx
import pytest

import opweld
from opweld.formats.common.specialiser import Specialiser, SpecialisingBuilder
from opweld.formats.paddle.operators.shapes import reshape_to
from opweld.formats.reading import read_model
from opweld.ir import build_module
from opweld.model.variants import needs_zero_sizes
from opweld.opset import tensor_of
from opweld.opset.interpreter import interpret
from opweld.runtime.specialisation import Specialisation
from tests.support.harness import onnx_model, operations, type_of
from tests.support.onnx_cases import by_onnx_runtime, floats

SIZES = "a = Shape<end=1>(x) b = Shape<start=1, end=2>(x) c = Shape<start=2>(x) n = Shape(z)"
NUMBERS = {"zero": [0], "one": [1], "two": [2], "rest": [-1]}


def reshaping(sizes, more="", z="float[n]"):
    return onnx_model(
        f"""(float[a,b,c] x, {z} z) => (float[] y) {{
            {SIZES} {more} s = Concat<axis=0>({sizes}) y = Reshape(x, s) }}""",
        **NUMBERS,
    )


def standard_shape(x, sizes):
    try:
        return x.reshape([n or x.shape[i] for i, n in enumerate(sizes)]).shape
    except ValueError:
        return None


@pytest.mark.parametrize(
    ("sizes", "more", "rule"),
    [
        ("c, b, a", "", lambda a, b, c, n: [c, b, a]),
        ("b, rest", "", lambda a, b, c, n: [b, -1]),
        ("n, b, c", "", lambda a, b, c, n: [n, b, c]),
        ("k, c", "k = Mul(a, b)", lambda a, b, c, n: [a * b, c]),
        ("k, rest", "k = Div(c, two)", lambda a, b, c, n: [c // 2, -1]),
        ("a, k, c", "k = Min(n, b)", lambda a, b, c, n: [a, min(n, b), c]),
        ("k, b, c", "k = Sub(n, one)", lambda a, b, c, n: [n - 1, b, c]),
        ("a, k, c", "f = NonZero(z) k = Shape<start=1>(f)", lambda a, b, c, n: [a, n, c]),
    ],
)
def test_any_computed_zero_copies(sizes, more, rule):
    data = reshaping(sizes, more).SerializeToString()
    first, exact = (
        read_model(data, {}, Specialisation(zero_sizes=each)).module for each in (False, True)
    )
    for *shape, n in itertools.product((0, 1, 4), repeat=4):
        feeds = {"x": floats(*shape), "z": np.ones(n, np.float32)}
        if (expected := standard_shape(feeds["x"], rule(*shape, n))) is None:
            continue
        assert interpret(exact, feeds)["y"].shape == expected
        try:
            assert interpret(first, feeds)["y"].shape == expected
        except opweld.Error as refusal:
            assert needs_zero_sizes(refusal) and 0 in rule(*shape, n)


def test_a_call_with_a_zero_takes_a_variant_and_no_other_does():
    model, z = opweld.load(reshaping("b, rest").SerializeToString()), floats(1)
    assert model.run({"x": floats(4, 3, 2), "z": z})["y"].shape == (3, 8)
    assert "variants" not in model.report()
    empty = {"x": floats(4, 0, 2), "z": z}
    assert model.run(empty)["y"].shape == (4, 0)
    executor = model.plan(empty)
    executor.rebind(empty)
    assert executor.run()["y"].shape == (4, 0) and "1 more compiled" in model.report()


def test_a_copied_size_that_does_not_fit_is_the_error():
    model = opweld.load(reshaping("b, a, c").SerializeToString())
    with pytest.raises(opweld.Error, match="0 elements cannot fill a shape of 32"):
        model.run({"x": floats(4, 0, 2), "z": floats(1)})


def test_a_probe_sees_the_copied_size():
    graph = """(float[a,b] x) => (float[] y) {
        b = Shape<start=1>(x) s = Concat<axis=0>(b, rest) r = Reshape(x, s) y = Squeeze(r) }"""
    model = opweld.load(onnx_model(graph, **NUMBERS).SerializeToString())
    assert model.run({"x": floats(1, 0)})["y"].shape == (0,)


def test_regrouped_heads_keep_plain_sizes():
    graph = """(float[b,s,8] x) => (float[] y) {
        b = Shape<end=1>(x) s = Shape<start=1, end=2>(x) rows = Mul(b, s)
        flat = Concat<axis=0>(rows, rest) matrix = Reshape(x, flat) r = Relu(matrix)
        heads = Concat<axis=0>(b, s, two, rest) y = Reshape(r, heads) }"""
    module = opweld.read(onnx_model(graph, **NUMBERS).SerializeToString())
    assert module.outputs[0].type == type_of("f32[b,s,2,4]")
    assert operations(module)["name_size"] == 0


@pytest.mark.parametrize(
    ("sizes", "shape", "expected"),
    [("n, b, c", (2, 3, 1), (2, 3, 1)), ("b, rest", (4, 0, 2), (4, 0))],
)
def test_an_optimised_model_copies_too(tmp_path, sizes, shape, expected):
    opweld.optimize(reshaping(sizes).SerializeToString(), tmp_path / "m.onnx")
    (y,) = by_onnx_runtime(onnx.load(tmp_path / "m.onnx"), {"x": floats(*shape), "z": floats(0)})
    assert y.shape == expected


def test_a_written_model_that_assumes_a_size_refuses_a_zero(tmp_path):
    opweld.write(opweld.read(reshaping("b, rest").SerializeToString()), tmp_path / "m.onnx")
    written = onnx.load(tmp_path / "m.onnx")
    assert by_onnx_runtime(written, {"x": floats(4, 3, 2), "z": floats(1)})[0].shape == (3, 8)
    with pytest.raises(Exception, match="out of data bounds"):
        by_onnx_runtime(written, {"x": floats(4, 0, 2), "z": floats(1)})


def test_a_text_that_assumes_a_size_refuses_a_zero(tmp_path):
    opweld.write(opweld.read(reshaping("b, rest").SerializeToString()), tmp_path / "m.opw")
    with pytest.raises(opweld.Error, match="a size of 0 in a reshape"):
        opweld.load(tmp_path / "m.opw").run({"x": floats(4, 0, 2), "z": floats(1)})


@pytest.mark.parametrize(
    ("shape", "sizes", "expected"),
    [((2, 3), (0, 3), (2, 3)), ((4, 0), (0, 4), (0, 4)), ((4, 0), (0, 0), (0, 0))],
)
def test_paddle_copies_a_size_unless_the_input_is_empty(shape, sizes, expected):
    types = {"x": type_of("f32[a,b]"), "z": type_of("f32[n,m]")}
    module, _ = Specialiser(Specialisation(), 1).module_or_probe(
        lambda: build_module(
            types, lambda x, z: reshape_to(x, tensor_of(z.shape)), ["y"], SpecialisingBuilder
        )
    )
    assert interpret(module, {"x": floats(*shape), "z": floats(*sizes)})["y"].shape == expected
