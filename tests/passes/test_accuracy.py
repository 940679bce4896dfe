"""No rewrite makes a NaN or flips a comparison that the model as written does not."""

from functools import partial

import numpy as np
import pytest

from opweld import opset
from opweld.dtypes import DType, f32
from opweld.opset import exp, literal, mean, minimum, relu, sqrt
from opweld.opset.interpreter import interpret
from tests.support.harness import Compiled, operations

SAME = {"strides": (1,), "dilations": (1,), "before": (1,), "after": (1,), "groups": 1}
WHOLE = np.arange(-192, 192, dtype=np.float32).reshape(2, 3, 64)
NOISE = np.random.default_rng(0).standard_normal((2, 3, 64), np.float32)


def by_channel(*numbers):
    return literal(np.reshape(numbers, (3, 1)), f32)


def counted(x):
    return opset.conv(x, literal(np.ones((3, 3, 3)), f32), **SAME)


def mixed(x):
    return opset.conv(x * 0, literal(NOISE[0, :, :9].reshape(3, 3, 3), f32), **SAME)


def normalised(y, average=0.3, variance=2.0, eps=1e-3):
    gain, bias, average, variance = (literal([n] * 3, f32) for n in (0.7, 0.1, average, variance))
    return opset.batch_norm(y, gain, bias, average, variance, eps=eps)


def as_written(function, x):
    compiled = Compiled(function, f"{DType.of(x.dtype)}[2,3,64]")
    return compiled(x)[0], interpret(compiled.reference, {"x0": x})["out0"]


EXACT = {
    "division": lambda x: x / 41,
    "division by channel": lambda x: (x - by_channel(1, 2, 3)) / by_channel(41, 47, 55),
    "two scales": lambda x: (x * by_channel(0.1, 0.3, 7) + 0.7) * by_channel(10, 3, 0.2) + 1,
    "negative zero": lambda x: 1 / (x * 0 + 0),
    "negative zero by channel": lambda x: 1 / ((x - by_channel(1, 2, 3)) * by_channel(-1, 2, -3)),
    "hard swish": lambda x: (y := x / 32) * minimum(relu(y + 3), 6) / 6,
    "a count times a scale": lambda x: counted(x) * 0.1,
    "a count over a divisor": lambda x: counted(x) / 9,
    "a count with two shifts": lambda x: counted(x) + by_channel(0.1, 0.2, 0.3) - 0.1,
    "a normalised count": lambda x: normalised(counted(x)),
    "a normalised bias": lambda x: normalised(mixed(x) + by_channel(0.3, 700, -5)),
    "a variance of zero": lambda x: normalised(mixed(x), variance=0, eps=0),
    "a shift that rounds": lambda x: mixed(x) + by_channel(0.3, 1.6, 2) + 2**23 - 2**23,
    "rms norm": lambda x: (y := opset.unsqueeze(x, [3])) / sqrt(mean(y * y, axes=(3,)) + 1e-12),
}


@pytest.mark.parametrize("name", EXACT)
def test_exact_arithmetic_stays_exact(name):
    np.testing.assert_array_equal(*as_written(EXACT[name], WHOLE))


@pytest.mark.parametrize(("weight", "scale"), [(1, 1e-42), (1e-37, 1e-8)])
def test_a_scale_is_not_folded_into_weights_that_would_underflow(weight, scale):
    w = abs(NOISE[0].T) * weight
    ours, theirs = as_written(lambda x: (x @ literal(w, f32)) * scale, abs(NOISE) * 1e30)
    np.testing.assert_allclose(ours, theirs, rtol=1e-5)


@pytest.mark.parametrize("dtype", [DType.f16, DType.bf16])
def test_half_types_are_rounded_between_fused_operations(dtype):
    def function(x):
        return (x * x / 3 + 2048) - 2048 + (x * 0.1 - opset.reduce_max(x * 0.1, axes=(2,)))

    np.testing.assert_array_equal(*as_written(function, (NOISE * 9).astype(dtype.numpy)))


def test_an_infinite_weight_leaves_the_other_shares_zero():
    x = np.where(WHOLE == 5, np.inf, NOISE)
    ours, theirs = as_written(lambda x: exp(x) / opset.reduce_sum(exp(x), axes=(2,)), x)
    np.testing.assert_allclose(ours, theirs, rtol=1e-6)


@pytest.mark.parametrize(
    ("q", "k", "v"),
    [
        ([1], [1, 1, 1], [3e38, 3e38, 3e38]),  # the values' sum overflows, and their mean does not
        ([3e38], [2, 1, 0], [1, 2, 3]),  # so does a score before it is scaled
        ([4], [0, -95, -200], [0, 1e30, 0]),  # a subnormal weight
        ([4], [0, -95, -95], [1, np.inf, 1]),
    ],
)
def test_attention_at_the_ends_of_the_range(q, k, v):
    def attend(q, k, v):
        return opset.softmax((q * 0.25) @ opset.swap_last(k), axes=(1,)) @ v

    compiled = Compiled(attend, "f32[1,1]", "f32[3,1]", "f32[3,1]")
    assert "attention" in operations(compiled.module)
    compiled.check(*(np.float32(each)[:, None] for each in (q, k, v)), looser=100)


@pytest.mark.parametrize(
    ("window", "strides", "dilations", "crop"),
    [
        ((3, 3), (2, 2), (1, 1), (1, 0)),
        ((1, 5), (2, 3), (1, 1), (0, 4)),
        ((4, 2), (2, 3), (1, 2), (-1, 1)),
        ((2, 3), (1, 2), (3, 2), (2, 2)),
    ],
)
def test_a_transposed_convolution_keeps_a_nan_in_its_place(window, strides, dilations, crop):
    geometry = {"strides": strides, "dilations": dilations, "before": crop, "after": (0, 1)}
    random = np.random.default_rng(0)
    x, w = (random.standard_normal(s, np.float32) for s in [(2, 4, 5, 6), (4, 3, *window)])
    x[0, 1, 2, 3] = np.nan
    exact = np.zeros((2, 6, 40, 40))  # with a margin of 1 before each axis
    for c, i, j in np.ndindex(4, *window):
        rows, columns = (
            slice(1 + tap * gap, 1 + tap * gap + size * step, step)
            for tap, gap, size, step in zip((i, j), dilations, (5, 6), strides, strict=True)
        )
        exact[:, c // 2 * 3 :][:, :3, rows, columns] += x[:, c, None] * w[c, :, i, j, None, None]
    convolve = partial(opset.conv_transpose, groups=2, **geometry)
    for taps in ("p,q", "{},{}".format(*window)):
        (ours,) = Compiled(convolve, "f32[2,4,n,m]", f"f32[4,3,{taps}]")(x, w)
        kept = exact[:, :, 1 + crop[0] :, 1 + crop[1] :][..., : ours.shape[2], : ours.shape[3]]
        np.testing.assert_allclose(ours, kept, atol=1e-5)
