"""The loop nests that static shapes and strides choose between."""

from functools import partial

import numpy as np
import pytest

from opweld import opset
from opweld.backend.target import TILINGS, host
from opweld.dtypes import DType
from opweld.ir import Symbol
from opweld.ir.sizes import hinted
from opweld.opset import ordering, products, quantised, transformer
from tests.support.fences import Fences
from tests.support.harness import Compiled, assert_all_close


def by_rows(x, axes=(-1,)):
    """Groups of one, two and three passes, which save values in the result or beside it."""
    weights = opset.exp(x / 4)
    return [
        opset.reduce_max(x, axes=axes),
        opset.sqrt(opset.mean(x * x, axes=axes)),
        opset.softmax(x, axes=axes),
        opset.log_softmax(x, axes=axes),
        weights * x / opset.reduce_sum(weights, axes=axes),
    ]


def totals(x):
    low = opset.reduce_min(x, axes=(0, 1))
    return [low, x - low, opset.reduce_max(x, axes=(0, 1)), opset.reduce_sum(x, axes=(0, 1))]


def rotary(x, cos, sin):
    return [transformer.rotated_pairs(x, cos, sin, interleaved=each) for each in (False, True)]


CASES = {
    "rows of 2": (by_rows, "f32[n,2]"),
    "rows of 21": (by_rows, "f64[3,n,21]"),
    "one long row": (by_rows, "f32[1,16999]"),
    "long rows of short lines": (partial(by_rows, axes=(0, 2)), "f32[1111,2,19]"),
    "totals": (totals, "f16[n,500]"),
    "few columns": (lambda x: [by_rows(x, (0,))[i] for i in (0, 1)], "f32[999,3]"),
    "argmax of a long row": (partial(ordering.arg_extreme, axis=1, largest=True), "i8[2,17000]"),
    "colours": (lambda x, mean, mask: (x - mean) * mask, "f32[2,n,3]", "f32[3]", "f32[n,1]"),
    "bytes": (lambda a, b: [a / b + b, opset.less(a, b)], "u8[n,5]", "u8[5]"),
    "halves of words": (opset.maximum, "i16[n,67]", "i16[n,1]"),
    "rotary by halves": (opset.rotary, "f32[2,n,22]", "f32[n,22]", "f32[3,1,1,1]"),
    "rotary": (rotary, "f32[2,n,22]", "f32[n,11]", "f32[n,11]"),
}


@pytest.mark.parametrize("tiling", TILINGS)
@pytest.mark.parametrize("name", CASES)
def test_case(name, tiling):
    compiled = Compiled(*CASES[name], target=host().tiled_as(tiling), tracer=Fences())
    for n in (0, 1, 16, 67) if compiled.reference.body.defines else (0,):
        compiled.check(n=n)
    compiled.check(*map(np.asfortranarray, compiled.inputs(n=19)))


@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_sharing_a_row_between_threads_keeps_its_bits(dtype):
    whole = Compiled(by_rows, f"{dtype}[n,m]", threads=1)
    with hinted({Symbol("n"): 1, Symbol("m"): 99_999}):
        shared = Compiled(by_rows, f"{dtype}[n,m]", threads=3)
    for n, m in ((1, 50_021), (19, 4097), (35, 5), (2, 0)):
        arrays = whole.inputs(n=n, m=m)
        assert_all_close(shared.check(*arrays), whole(*arrays), looser=0)


def test_the_totals_of_one_tensor_share_a_pass():
    compiled = Compiled(lambda x: totals(opset.exp(x) + 1), "f32[99,500]")
    compiled.check()
    assert "reduce_min + reduce_max + reduce_sum" in compiled.kernels


def test_a_nan_stays_in_its_own_row():
    compiled = Compiled(by_rows, "f32[99,20]")
    (x,) = compiled.inputs()
    x[3, 19], x[17, 0], x[98] = np.nan, np.inf, -np.inf
    compiled.check(x)


@pytest.mark.parametrize("dtype", [DType.i8, DType.u8], ids=str)
def test_quantising_rounds_to_even_and_saturates(dtype):
    x = np.float32([*np.arange(-700, 700) / 4, np.nan, np.inf, -np.inf, 1e30])
    compiled = Compiled(quantised.quantise, "f32[n]", "f32[]", f"{dtype}[]")
    compiled.check(x, np.float32(0.5), dtype.numpy.type(3))


def test_determinants_of_special_matrices():
    swapped, singular, spoilt = np.eye(3)[[1, 0, 2]], np.ones((3, 3)), np.zeros((3, 3))
    spoilt[2, 0] = np.nan
    matrices = np.float32([swapped, singular, spoilt, np.diag([2.0**100, 2.0**100, 2.0**-120])])
    (result,) = Compiled(products.determinant, "f32[n,3,3]")(matrices)
    np.testing.assert_array_equal(result, [-1, 0, np.nan, 2.0**80])
