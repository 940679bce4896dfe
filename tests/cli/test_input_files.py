"""Inputs on the command line, in the forms in which people save them."""

import io
import json

import ml_dtypes
import numpy as np
import pytest

import opweld
from opweld.cli.inputs import gather_inputs
from opweld.model.input_files import read_input
from opweld.runtime.image import TensorInfo
from tests.support.harness import load_text

X = np.arange(6).reshape(2, 3)


def saved(save, *arrays, **named):
    save(file := io.BytesIO(), *arrays, **named)
    return file.getvalue()


def npy(*numbers, dtype=None):
    return saved(np.save, np.array(numbers, dtype))


@pytest.fixture
def read(tmp_path):
    def read(data, dtype, **info):
        (tmp_path / "x.json").write_bytes(data)
        return read_input(tmp_path / "x.json", TensorInfo("x", dtype, (None, 3), **info))

    return read


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int64", "uint8", "int4"])
@pytest.mark.parametrize(
    "data",
    [
        *(
            saved(np.save, X.astype(t, order))
            for t in ("<f8", ">f4", ">i2", "u8")
            for order in "CF"
        ),
        saved(np.savez, X),
        saved(np.savez_compressed, other=X + 1, x=np.asfortranarray(X.astype(">f8"))),
        *(json.dumps(X.tolist()).encode(code) for code in ("utf-8", "utf-8-sig", "utf-16")),
        b'{\r\n\t"x": [[0.0, 1, 2e0], [3, 4, 5]]\r\n}\r\n',
    ],
    ids=lambda _: "",
)
def test_every_form_gives_the_same_tensor(read, data, dtype):
    x = read(data, dtype)
    assert x.dtype == np.dtype(dtype) and x.astype(float).tolist() == X.tolist()


@pytest.mark.parametrize(
    ("data", "dtype", "expected"),
    [
        (b"[0.1, NaN, -Infinity]", "float32", np.float32([0.1, np.nan, -np.inf])),
        (b"[18446744073709551615, 1.0]", "uint64", np.uint64([2**64 - 1, 1])),
        (b"[9007199254740993, 1.0]", "int64", np.int64([2**53 + 1, 1])),
        (b"[true, 0]", "bool", np.array([True, False])),
        (b"7", "int32", np.array(7, np.int32)),
        (b"[]", "int32", np.empty((0, 3), np.int32)),
        (npy(np.nan, np.inf, 0.5), "float16", np.float16([np.nan, np.inf, 0.5])),
        (npy(2**60), "float32", np.float32([2**60])),
    ],
)
def test_values_are_exact(read, data, dtype, expected):
    np.testing.assert_array_equal(read(data, dtype), expected, strict=True)


@pytest.mark.parametrize(
    ("data", "dtype", "message"),
    [
        (npy(1, 0.1), "float32", r"0.1 at \[1\], which float32 cannot hold exactly"),
        (npy(2**53 + 1), "float64", "cannot hold"),
        (npy(2.0**63), "int64", "cannot hold"),
        (npy(-1), "uint64", "cannot hold"),
        (npy(np.nan), "int32", "cannot hold"),
        (npy(2), "bool", "cannot hold"),
        (npy(1j), "float32", "holds complex128"),
        (npy("1"), "float32", "holds <U1"),
        (npy(1, dtype=ml_dtypes.bfloat16), "bfloat16", "no known type"),
        (npy({}), "float32", "holds more than arrays of numbers"),
        (npy(1, 2)[:-1], "int64", "is damaged"),
        (saved(np.savez, a=X, b=X), "int64", 'nothing of that name, but "a", "b"'),
        (b"", "float32", "is empty"),
        (b"[16777217]", "float32", "cannot hold"),
        (b"[1e39]", "float32", "cannot hold"),
        (b"[1e999]", "float64", "too large"),
        (b"[1.5]", "int64", "cannot hold"),
        (b"[256]", "uint8", "cannot hold"),
        (b"[[1], [2, 3]]", "int64", "rows of different lengths"),
        (b'[1, "2"]', "int64", '"2" where a number should be'),
        (b"[1, null]", "float32", "null where a number should be"),
        (b'{"x": 1, "x": 2}', "int64", '"x" 2 times'),
        (b"[1,\n2,]", "int64", "line 2"),
        (b"[" * 99 + b"]" * 99, "int64", "nested too deep"),
        (b"[" * 99999, "int64", "not valid JSON"),
        (b"version https://git-lfs.github.com/spec/v1\n", "int64", "Git LFS pointer"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_what_would_be_lost_or_guessed_is_refused(read, data, dtype, message):
    with pytest.raises(opweld.Error, match=f'input "x": .*{message}'):
        read(data, dtype)


def test_one_file_may_hold_every_input(tmp_path):
    model = load_text(
        "(seq(float[n]) s, int32[n] a, optional(float) o) => (y) {"
        "t = SequenceAt(s, last) b = Cast<to=1>(a) y = Add(t, b) }",
        last=-1,
    )
    (path := tmp_path / "lr=1.json").write_text('{"s": [[0], [1, 2]], "a": [3, 4], "o": null}')
    assert model.run(gather_inputs(model, [str(path)], []))["y"].tolist() == [4, 6]
    np.savez(tmp_path / "in.npz", a=[5, 6])
    inputs = gather_inputs(model, [str(tmp_path / "in.npz"), f"s={path}"], [])
    assert model.run(inputs)["y"].tolist() == [6, 8]
    path.write_text('{"z": 1}')
    with pytest.raises(opweld.Error, match='there is no input "z"'):
        gather_inputs(model, [str(path)], [])
