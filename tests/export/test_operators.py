"""Exported operators arrange their axes natively, and must agree with `opweld.ops`."""

import shutil
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from opweld import Error, Status, ops
from opweld.dtypes import DType
from opweld.ops.arrange.roles import WINDOWED
from opweld.ops.catalogue import CATALOGUE
from tests.support.c_interface import OUT, Export, words
from tests.support.harness import random_array

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler"
)
RANDOM = np.random.default_rng(0)


def scrambled(*shape, dtype=DType.f32):
    """With its axes in any order in memory, and perhaps reversed or spread out."""
    order, step = RANDOM.permutation(len(shape)), RANDOM.choice([1, 1, -1, 2])
    stored = [shape[axis] * (abs(step) if i == 0 else 1) for i, axis in enumerate(order)]
    x = random_array(dtype, stored, RANDOM)
    return (x[::step] if shape else x).transpose(np.argsort(order))


def channels_last(x):
    return np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)


def axes(*numbers):
    return {"axes": numbers}


# For each operator, its operands' shapes and its attributes.
CASES = {
    "add": [([(2, 3, 4), (3, 1)], {}), ([(), ()], {}), ([(0, 3), (1, 3)], {})],
    "gelu": [([(2, 9)], {"approximate": False}), ([(2, 9)], {"approximate": True})],
    "matmul": [([(2, 1, 3, 4), (5, 4, 6)], {}), ([(3, 0), (0, 2)], {})],
    "linear": [([(3, 4), (4, 5), (5,)], {}), ([(1, 3, 4), (4, 5), (5,)], {})],
    "cdist": [([(2, 1, 5, 3), (4, 6, 3)], {"p": p}) for p in (0.0, 1.0, 2.0, 2.5, np.inf)],
    "attention": [([(2, 3, 4), (2, 5, 4), (2, 5, 6), m], {"scale": 0.3}) for m in (None, (5,))],
    "bias_add_grad": [([(2, 3, 4, 5)], {"data_format": each}) for each in ("NHWC", "NCHW")],
    "reduce_sum": [([(2, 3, 4)], axes(*each)) for each in ((0,), (-1,), (0, 2), (0, 1, 2))]
    + [([(2, 0)], axes(1))],
    "layer_norm": [([(2, 3, 4), gain, None], axes(-1) | {"eps": 0.1}) for gain in (None, (4,))],
    "bias_add": [([(2, 3, 4, 5), (3,)], {}), ([(2, 3), (3,)], {})],
}


def in_c(name, named, out=OUT):
    arguments = []
    for parameter in CATALOGUE[name].signature.parameters:
        if parameter == "axes":
            arguments += [words(named["axes"]), len(named["axes"])]
        elif parameter in named:
            value = named[parameter]
            arguments.append(value.encode() if isinstance(value, str) else value)
    return [*arguments, out, *[0] * CATALOGUE[name].has_math]


@pytest.mark.parametrize("name", CASES)
def test_operators_agree_with_python(tmp_path, name):
    operator = Export(tmp_path, operator=name, dtypes=["float32"]).loaded()
    for shapes, attributes in CASES[name] * 6:
        operands = (None if shape is None else scrambled(*shape) for shape in shapes)
        named = dict(zip(CATALOGUE[name].operands, operands, strict=True)) | attributes
        expected = getattr(ops, name)(**named)
        (result,) = operator(*in_c(name, named))
        operator(*in_c(name, named, out := scrambled(*expected.shape)))
        for found in (result, out):
            assert_allclose(found, expected, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("name", "filters", "attributes"),
    [
        ("conv", [(6, 2, 3, 2)], {"strides": (2, 1), "before": 1, "groups": 2}),
        ("conv_transpose", [(4, 3, 3)], {"strides": 2}),
        ("max_pool", [], {"window": 3, "strides": 2, "after": (1, 0)}),
        ("average_pool", [], {"window": (2, 3), "before": 1}),
    ],
)
def test_operators_that_are_compiled_for_a_window(tmp_path, name, filters, attributes):
    def options(pairs):
        return [f"{key}={'x'.join(map(str, np.ravel(value)))}" for key, value in pairs]

    rank = len(filters[0]) if filters else 4
    example = zip(CATALOGUE[name].operands, [(1, 4, 5, 5)[:rank], *filters], strict=True)
    given = {"shapes": options(example), "attributes": options(attributes.items())}
    operator = Export(tmp_path, operator=name, dtypes=["float32"], **given).loaded()
    ws, math = [scrambled(*shape) for shape in filters], [0] * CATALOGUE[name].has_math
    for shape in [(2, 4, 9, 7), (1, 4, 3, 20), (0, 4, 5, 5)]:
        x = scrambled(*shape[:rank])
        expected = getattr(ops, name)(x, *ws, **attributes)
        assert_allclose(operator(x, *ws, OUT, *math)[0], expected, atol=1e-5, strict=True)
        operator(channels_last(x), *ws, out := channels_last(0 * expected), *math)
        assert_allclose(out, expected, atol=1e-5)
    with pytest.raises(Error, match=f"x has rank {rank - 1}, not {rank}"):
        operator(x[:, 0], *ws, OUT, *math)
    for w in ws:
        with pytest.raises(Error, match="has size 1 on axis 0"):
            operator(x, w[:1], OUT, *math)
        with pytest.raises(Error, match="channels"):
            operator(x[:, 1:], w, OUT, *math)


def test_every_operator_exports(tmp_path, exhaustive):
    names = [name for name, spec in CATALOGUE.items() if spec.arrangement is not WINDOWED]
    for name in names if exhaustive else ["where", "batch_norm"]:
        dtypes = [CATALOGUE[name].dtypes[-1].full_name]
        operator = Export(tmp_path / name, operator=name, dtypes=dtypes).loaded()
        assert "NetGetWorkspaceSize" in operator.header.read_text()


def test_mv_in_all_its_dtypes(tmp_path):
    mv = Export(tmp_path, operator="mv")
    for dtype in CATALOGUE["mv"].dtypes:
        for rows, columns in ((7, 33), (40, 9), (3, 0), (0, 3)):
            a, x = scrambled(rows, columns, dtype=dtype), scrambled(columns, dtype=dtype)
            assert_array_equal(mv(a, x, OUT, 1)[0].view("u1"), ops.mv(a, x).view("u1"))
    a, x = scrambled(9, 9), scrambled(9)
    expected = ops.mv(a, x)
    mv(a, x, x, 0)
    assert_array_equal(x, expected)
    for status, pattern, arguments in (
        (Status.MISSING_ARGUMENT, "vec is missing", (a, None, x, 0)),
        (Status.INVALID_ARGUMENT, "self is float32, vec is float64", (a, x.astype(float), x, 0)),
        (Status.INVALID_ARGUMENT, "self has rank 1, not 2", (x, x, x, 0)),
        (Status.INVALID_ARGUMENT, "9 columns, the vector has length 8", (a, x[1:], x, 0)),
        (Status.INVALID_ARGUMENT, "out has size 8 on axis 0", (a, x, x[1:], 0)),
        (Status.INVALID_ARGUMENT, "cubeMathType is 2", (a, x, x, 2)),
        (Status.NO_KERNEL, "no kernel takes", (a.view("i4"), x.view("i4"), x, 0)),
    ):
        with pytest.raises(Error, match=pattern) as caught:
            mv(*arguments)
        assert caught.value.status == status
    assert_array_equal(x, expected)


def test_bad_attributes_and_shapes_are_refused(tmp_path):
    total = Export(tmp_path, name="Sum", operator="reduce_sum", dtypes=["float32"]).loaded()
    cdist = Export(tmp_path, name="Cdist", operator="cdist", dtypes=["float64"]).loaded()
    x, points = np.ones((2,) * 6, np.float32), np.ones((2, 3, 4))
    assert total(x, words([3, 4, 5]), 3, OUT)[0].ravel().tolist() == [8] * 8
    for pattern, operator, arguments in (
        ("there is no axis 6", total, (x, words([6]), 1)),
        ("axis 5 is named twice", total, (x, words([5, -1]), 2)),
        ("the axes merge to 3", total, (x, words([0, 2, 4]), 3)),
        ("p must be", cdist, (points, points, -1.0)),
        ("p must be", cdist, (points, points, np.nan)),
        ("sizes 2 and 5 do not broadcast", cdist, (points, np.ones((5, 3, 4)), 2.0)),
        ("x1 has 4 columns, but x2 has 3", cdist, (points, points[..., 1:], 2.0)),
    ):
        with pytest.raises(Error, match=pattern):
            operator(*arguments, OUT)
