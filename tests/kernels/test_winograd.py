"""Whatever its inputs and filters, a convolution is about as accurate as direct sums."""

from functools import cache, partial

import numpy as np
import pytest

from opweld import opset
from opweld.opset import packed, winograd
from tests.support.harness import Compiled, operations

CHANNELS = 20
# The points, the window, the dilation and the size of the image.
METHODS = [
    ((6, 6), (3, 3), 1, (21, 26)),
    ((4, 8), (2, 5), 2, (19, 30)),
    ((6, 6, 1), (3, 3, 3), 1, (6, 7, 9)),
    ((8,), (3,), 1, (300,)),
    ((8,), (7,), 3, (300,)),
]


def spiked(value, share=0.002):
    return lambda x, random: np.where(random.random(x.shape) < share, value, x)


def by_pixel(x, random):
    return random.random((1, 1, *x.shape[2:]))


def by_channel(x, random):
    return random.random((1, CHANNELS, *(1,) * (x.ndim - 2)))


INPUTS = {
    "noise": lambda x, _: x,
    "sparse mask": lambda x, random: random.random(x.shape) < 0.005,
    "denser mask": lambda x, random: random.random(x.shape) < 0.05,
    "masked pixels": lambda x, random: x * (by_pixel(x, random) < 0.3),
    "faint pixels": lambda x, random: x * 1e-30 * (by_pixel(x, random) < 0.3),
    "bright pixels": lambda x, random: x * np.where(by_pixel(x, random) < 0.03, 1e3, 1),
    "powers": lambda x, _: x**8,
    "ramp": lambda x, _: x * 8.0 ** (np.arange(x.shape[-1]) % 20),
    "masked channels": lambda x, r: x * ((by_channel(x, r) < 0.5) | (by_pixel(x, r) < 0.1)),
    "loud channels": lambda x, random: x * 1e9 ** by_channel(x, random),
    "huge": lambda x, _: x * 3e36,
    "many outliers": spiked(1e6, 0.03),
    **{f"outliers of {value}": spiked(value) for value in (1e3, 1e6, -3e38, np.inf, np.nan)},
}


def diagonal(w):
    return np.eye(len(w), CHANNELS).reshape(*w.shape[:2], *(1,) * (w.ndim - 2))


FILTERS = {
    "noise": lambda w, _: w,
    "positive": lambda w, _: abs(w),
    "ones": lambda w, _: np.ones_like(w),
    "pruned": spiked(0, 0.5),
    "causal": lambda w, _: w * (np.arange(w.shape[-1]) < w.shape[-1] - 1),
    "nearly causal": lambda w, _: w * np.where(np.arange(w.shape[-1]) == 0, 1e-4, 1),
    "diagonal": lambda w, _: w * diagonal(w),
    "nearly diagonal": lambda w, _: w * (diagonal(w) + 1e-4),
    "dead channels": lambda w, random: w * (by_channel(w, random) < 0.5),
    "loud filters": lambda w, random: (w.T * 1e-12 ** random.random(len(w))).T,
    "outliers": lambda w, random: spiked(1e5, 0.001)(w, random) / 1e5,
}


def geometry(window, gap):
    padding = tuple(taps // 2 * gap for taps in window)
    return {"dilations": (gap,) * len(window), "before": padding, "after": padding}


def direct(x, w, window, gap):
    return opset.conv.reference(x, w, groups=1, strides=(1,) * len(window), **geometry(window, gap))


@cache
def compiled(points, window, gap, space, threads=2):
    def convolve(x, w):
        panels = packed.pack(packed.filter_matrices(w, 1), width=32)
        return winograd.convolve(x, panels, points, window, outputs=40, **geometry(window, gap))

    types = [f"f32{[*lead, *rest]}".replace(" ", "") for lead, rest in shapes(window, space)]
    return Compiled(convolve, *types, threads=threads)


def shapes(window, space):
    return ((2, CHANNELS), space), ((40, CHANNELS), window)


def noise(random, window, space):
    x, w = (random.standard_normal((*lead, *rest)) for lead, rest in shapes(window, space))
    return x, w / 16


@pytest.mark.parametrize("filters", FILTERS)
@pytest.mark.parametrize("method", METHODS, ids=str)
def test_each_error_is_small_beside_its_own_window(method, filters):
    (_, window, gap, space), random = method, np.random.default_rng(0)
    for name, change in INPUTS.items():
        x, w = noise(random, window, space)
        x, w = np.float32(change(x, random)), np.float32(FILTERS[filters](w, random))
        (ours,) = compiled(*method)(x, w)
        with np.errstate(all="ignore"):
            exact, size = direct(x, w, window, gap), direct(abs(x), abs(w), window, gap)
            fits = size < 3e38
            wrong = ~(abs(ours - exact) <= 64 * 2.0**-24 * size + 1e-43)
        assert not (wrong & fits).any(), (
            name,
            np.nanmax((abs(ours - exact) / size)[wrong]) * 2**24,
        )
        np.testing.assert_array_equal(ours[~np.isfinite(size)], exact[~np.isfinite(size)], name)


@pytest.mark.parametrize("method", METHODS, ids=str)
def test_counts_are_exact(method):
    (_, window, gap, space), random = method, np.random.default_rng(0)
    x, w = noise(random, window, space)
    x, w = np.float32(x > -2), np.float32(np.ceil(abs(w) * 64) * np.sign(w))
    np.testing.assert_array_equal(compiled(*method)(x, w)[0], direct(x, w, window, gap))


def test_ordinary_patches_keep_the_method_on_any_number_of_threads():
    (_, window, _, space), random = METHODS[0], np.random.default_rng(0)
    x, w = map(np.float32, noise(random, window, space))
    (clean,) = compiled(*METHODS[0])(x, w)
    x[0, 0, 0, 0] = 1e6  # which only the first patch reads
    (spoiled,), (alone,) = (compiled(*METHODS[0], threads)(x, w) for threads in (2, 1))
    np.testing.assert_array_equal(spoiled, alone)
    changed = (clean != spoiled).any(1)
    assert changed[0, :4, :4].all() and changed.sum() == 16


def test_a_plain_convolution_takes_the_method():
    convolve = partial(opset.conv, groups=1, strides=(1, 1), **geometry((3, 3), 1))
    assert "winograd_conv" in operations(
        Compiled(convolve, "f32[1,32,40,40]", "f32[32,32,3,3]").module
    )
