"""Copies, selections and gathers, at the sizes and strides where they change their method."""

import itertools
from functools import partial

import numpy as np
import pytest

from opweld import Error, opset
from opweld.backend.target import TILINGS, host
from opweld.dtypes import DType
from opweld.opset import coordinates, indexing, ordering, resampling, views
from tests.support.fences import Fences
from tests.support.harness import Compiled


def fenced(*case, tiling=None, **options):
    target = host().tiled_as(tiling) if tiling else None
    return Compiled(*case, tracer=Fences(), target=target, **options)


def arrangements(x):
    """The same elements: dense, by columns, with gaps, and backward."""
    yield x
    yield np.asfortranarray(x)
    yield np.repeat(x, 2, -1)[..., ::2]
    yield np.flip(np.flip(x).copy())


@pytest.mark.parametrize("tiling", ["avx2", "avx512", "neon"])
@pytest.mark.parametrize("dtype", ["u8", "bf16", "f32", "i64", "c128"])
def test_copies_keep_every_bit(dtype, tiling):
    def copies(x, pixels, planes):
        return [
            opset.swap_last(x),
            views.flipped(x, 1),
            opset.narrow(x, axis=1, start=0, count=x.shape[1] // 2, step=2),
            opset.broadcast_to(opset.unsqueeze(x, [2]), shape=(*x.shape, 2)),
            opset.swap_last(pixels),
            opset.swap_last(planes),
        ]

    shapes = ("n,m", "m,3", "3,m")
    compiled = fenced(copies, *(f"{dtype}[{shape}]" for shape in shapes), tiling=tiling)
    bits, numpy = np.random.default_rng(0), DType[dtype].numpy
    for n, m in ((0, 5), (1, 1), (3, 33), (17, 7), (70, 131), (2, 4111)):
        arrays = (
            np.frombuffer(bits.bytes(a * b * numpy.itemsize), numpy).reshape(a, b)
            for a, b in ((n, m), (m, 3), (3, m))
        )
        for x, pixels, planes in zip(*map(arrangements, arrays), strict=True):
            expected = (x.T, x[:, ::-1], x[:, : m - 1 : 2], np.stack([x, x], 2), pixels.T, planes.T)
            for ours, theirs in zip(compiled(x, pixels, planes), expected, strict=True):
                assert ours.tobytes() == theirs.tobytes()


def hard_lines(dtype, size):
    """Shuffled, sorted both ways, periodic, and with few distinct values, among them extremes."""
    random = np.random.default_rng(size)
    if dtype.is_float:
        spread = random.standard_normal(size).astype(dtype.numpy)
        few = np.array([np.nan, -np.nan, np.inf, -np.inf, 0, -0.0, 1], dtype.numpy)
    else:
        spread = random.integers(*dtype.limits, size, dtype.numpy, endpoint=True)
        few = np.array([*dtype.limits, 0, 1], dtype.numpy)
    rare = np.where(random.random(size) < 0.002, random.choice(few, size), spread)
    lines = [spread, np.sort(spread), np.sort(spread)[::-1], np.resize(spread[:16], size), rare]
    return np.stack([*lines, random.choice(few, size), *(np.full(size, x) for x in few[:3])])


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize(
    ("dtype", "tiling"),
    list(zip(["f32", "f64", "i8", "u32", "i64", "u64"], itertools.cycle(TILINGS))),
)
def test_top_indices_are_those_of_a_stable_sort(dtype, tiling, descending):
    def ranked(x, counted):
        return [
            ordering.top_indices(x, axis=1, count=counted.shape[0], descending=descending),
            ordering.arg_extreme(x, axis=1, largest=descending),
        ]

    compiled = fenced(ranked, f"{dtype}[n,m]", "bool[k]", tiling=tiling)
    sizes = {9: (0, 2, 9), 100: (1, 50, 97), 1000: (3, 200, 1000), 33_333: (100,)}
    for size, counts in sizes.items():
        for count in counts:
            compiled.check(hard_lines(DType[dtype], size), np.zeros(count, bool))


@pytest.mark.parametrize("threads", [1, 5])
@pytest.mark.parametrize("repeats", [False, True])
def test_scatter_adds_in_order(threads, repeats):
    add = partial(indexing.scatter, axis=0, combine="add")
    compiled = fenced(add, "f32[10,n]", "i64[m,n]", "f32[m,n]", threads=threads)
    x, indices, updates = compiled.inputs(n=75, m=2000)
    compiled.check(x, indices[:, :1].repeat(75, 1) if repeats else indices, updates, looser=0)


RESIZES = {
    "nearest": {"mode": "nearest", "shape": (2, 19, 14, 105)},
    "nearest down": {"mode": "nearest", "shape": (2, 19, 5, 16)},
    "linear": {"mode": "linear", "shape": (2, 19, 10, 81)},
    "cubic down": {"mode": "cubic", "shape": (2, 19, 5, 17)},
}


@pytest.mark.parametrize("name", RESIZES)
def test_a_resize_has_the_same_bits_in_every_layout(name):
    resize = partial(resampling.resize, coordinates="half_pixel", **RESIZES[name])

    def from_channels_last(x):
        return resize(opset.transpose(x, perm=(0, 3, 1, 2)))

    def channels_last(x):
        return opset.transpose(from_channels_last(x), perm=(0, 2, 3, 1))

    planar = Compiled(resize, "f32[2,19,7,35]")
    (x,) = planar.inputs()
    x[0, 3, 2, 17], x[1, 0, 0, 0] = np.nan, np.inf
    (expected,), pixels = planar.check(x), np.ascontiguousarray(x.transpose(0, 2, 3, 1))
    results = [
        planar(np.asfortranarray(x))[0],
        Compiled(from_channels_last, "f32[2,7,35,19]")(pixels)[0],
        Compiled(channels_last, "f32[2,7,35,19]")(pixels)[0].transpose(0, 3, 1, 2),
    ]
    for result in results:
        np.testing.assert_array_equal(result, expected)


def test_a_slice_at_a_bad_index_is_an_error():
    compiled = Compiled(coordinates.gather_slices, "f32[n,4,20]", "i64[2]", "i64[2]")
    for rows, columns, message in ((3, [0, -5], "-5 .* size 4"), (0, [0, 1], "0 .* size 0")):
        with pytest.raises(Error, match=f"index {message}"):
            compiled(np.ones((rows, 4, 20), np.float32), np.int64([0, 0]), np.int64(columns))
