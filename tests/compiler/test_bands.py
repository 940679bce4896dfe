"""Chains of layers give the same bits in bands as they do layer by layer."""

import random
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from opweld import opset
from opweld.backend.target import host
from opweld.compiler.bands import chains, choosing, kernel
from opweld.compiler.diagnostics.tracing import Tracer
from opweld.compiler.schedule import Schedule
from opweld.dtypes import f32, i8
from opweld.opset import views
from opweld.opset.quantised import dequantise, quantise
from opweld.runtime.program import Program
from tests.support.bounds import bounds_of
from tests.support.few_bits import times_few_bits
from tests.support.harness import Compiled
from tests.support.random_graphs import TYPES, random_network, random_sizes

SMALL_CACHE = replace(host(), tiling=replace(host().tiling, l2_bytes=32 << 10))


@pytest.fixture
def always(monkeypatch):
    """The longest chains and the shortest bands, whatever they cost."""
    monkeypatch.setattr(choosing, "_gain", lambda chain, *_: len(chain.layers) ** 2)
    monkeypatch.setattr(chains.Chain, "fewest_elements", lambda *_: 1)
    monkeypatch.setattr(kernel._Runner, "_pays", lambda _, units, *__: units > 0)


def weights(*shape):
    values = np.random.default_rng(shape).standard_normal(shape) / np.prod(shape[1:]) ** 0.5
    return opset.constant(value=values.astype(np.float32))


def window(taps=1, stride=1, dilation=1, before=None):
    reach = (taps - 1) * dilation
    before = reach // 2 if before is None else before
    sizes = {"strides": stride, "dilations": dilation, "before": before, "after": reach - before}
    return {name: (size, size) for name, size in sizes.items()}


def conv(x, outputs, taps=1, groups=1, **geometry):
    w = weights(outputs, x.shape[1] // groups, taps, taps)
    return opset.conv(x, w, groups=groups, **window(taps, **geometry))


def depthwise(x, taps=3, **geometry):
    return conv(x, x.shape[1], taps, x.shape[1], **geometry)


def channels_first(x):
    return opset.transpose(x, perm=(0, 3, 1, 2))


def inverted_residual(x):
    return x + conv(opset.tanh(depthwise(opset.tanh(conv(x, 48)))), x.shape[1])


def convnext(x):
    y = opset.transpose(depthwise(x, 5), perm=(0, 2, 3, 1))
    y = y / opset.sqrt(opset.reduce_sum(y * y, axes=(3,)) + 1)
    return x + channels_first(opset.tanh(y @ weights(32, 40)) @ weights(40, 32))


def stem(x):
    pooled = opset.max_pool(x, window=(2, 2), **window(2))
    both = opset.concat(pooled, conv(conv(x, 32, 2, dilation=2), 32), axis=1)
    return conv(both, 32, 3, stride=2)


def excited(x):
    return conv(conv(x * opset.tanh(conv(opset.reduce_max(x, axes=(2, 3)), 32)), 40), 32)


def tokens(x):
    """An image as a sequence, and back."""
    n, channels, h, w = x.shape
    y = opset.reshape(opset.transpose(x, perm=(0, 2, 3, 1)), shape=(n, h * w, channels))
    return channels_first(opset.reshape(opset.tanh(y @ weights(32, 32)), shape=(n, h, w, 32)))


def upsampled(x):
    geometry = window(2, 2) | {"before": (0, 0), "after": (0, 0)}
    return opset.tanh(opset.conv_transpose(x, weights(32, 32, 2, 2), groups=1, **geometry))


BLOCKS = {
    "inverted residual": inverted_residual,
    "convnext": convnext,
    "stem": stem,
    "squeeze and excite": excited,
    "tokens": lambda x: tokens(depthwise(tokens(x))),
    "upsampled": upsampled,
    "own residual": lambda x: x + depthwise(x),
    "skipped rows": lambda x: conv(depthwise(x, stride=2, before=0), 32, stride=3),
    "dilated": lambda x: depthwise(depthwise(x, dilation=3), 2, before=1),
    "average": lambda x: opset.average_pool(x, window=(3, 3), **window(3, 2)),
}
SIZES = [(1, 37, 9), (3, 11, 21), (2, 1, 8), (1, 64, 1), (0, 5, 5)]


def network(*blocks):
    def function(x):
        x = conv(channels_first(x), 32)
        for block in blocks:
            x = block(x)
        return opset.transpose(conv(x, 32), perm=(0, 2, 3, 1))

    return function


def banded_launches(tracer):
    return [name for event in tracer.take() if "bands" in (name := tracer.sites[event.site].name)]


def assert_same_bits(function, type, all_sizes, target=SMALL_CACHE):
    """Gives the chains that ran in bands."""
    banded = Compiled(function, type, target=target, tracer=Tracer())
    with mock.patch.object(Schedule, "form_chains"):
        plain = Compiled(function, type)
    for sizes in all_sizes:
        arrays = plain.inputs(**dict(zip("nhw", sizes, strict=False)))
        expected = [x.tobytes() for x in plain.check(*arrays)]
        for threads in (1, 2, 5):
            banded.program = Program(banded.image, threads)
            assert [x.tobytes() for x in banded(*arrays)] == expected
    return banded_launches(banded.tracer)


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block(always, name):
    assert assert_same_bits(network(BLOCKS[name]), "f32[n,h,w,24]", SIZES)


@pytest.mark.parametrize(("name", "layers"), [("tokens", 5), ("upsampled", 5)])
def test_a_chain_goes_on_through_reshapes(always, name, layers):
    chained = assert_same_bits(network(BLOCKS[name]), "f32[2,23,8,24]", [()])
    assert max(each.count(",") + 1 for each in chained) >= layers


def test_quantised_layers(always):
    def rounded(x, scale=1 / 16, zero=3):
        parameters = opset.literal(scale, f32), opset.literal(zero, i8)
        return dequantise(quantise(x, *parameters), *parameters)

    def layer(x, outputs, taps, groups=1):
        w = rounded(weights(outputs, x.shape[1] // groups, taps, taps), 1 / 128, 0)
        return rounded(opset.conv(x, w, groups=groups, **window(taps)))

    def layers(x):
        x = layer(rounded(channels_first(x)), 64, 3)
        x = rounded(x + layer(layer(rounded(x * opset.relu(rounded(x + 1))), 64, 3, 64), 64, 1))
        x = rounded(opset.average_pool(x, window=(2, 2), **window(2)))
        return opset.transpose(layer(x, 32, 1), perm=(0, 2, 3, 1))

    (chain, *_) = assert_same_bits(layers, "f32[n,h,w,24]", SIZES[:3])
    assert "dot_depthwise" in chain


@pytest.mark.parametrize("int8", [False, True])
def test_products_with_a_few_bits(always, int8):
    def layers(x):
        # Rounding to bytes leaves these signs as they are, so the reference need not round.
        for seed, columns in enumerate((64, 40)):
            signs = opset.as_dtype(opset.less(x, 0.5), x.dtype) * 127
            x = times_few_bits("int4", 32, columns, int8, seed)(signs)
        return x

    chained = assert_same_bits(layers, "f32[n,h,32]", [(2, 37), (1, 1)])
    assert any(each.count("few_bit") == 2 for each in chained)


def test_copies_from_and_to_planes_join_the_chain(always):
    chained = assert_same_bits(lambda x: conv(depthwise(conv(x, 64)), 64), "f32[n,64,h,w]", SIZES)
    assert any(each.count("copy") == 2 for each in chained)


@pytest.mark.parametrize("seed", range(3))
def test_blocks_of_static_size(always, seed):
    blocks = random.Random(seed).sample(list(BLOCKS.values()), 2)
    assert assert_same_bits(network(*blocks), f"f32[{1 + seed},45,8,24]", [()])


@pytest.mark.parametrize("type", ["f32[h,24]", "f32[n,h,24]"])
def test_a_feed_forward_block(always, type):
    def function(x):
        return x + opset.tanh(x @ weights(24, 100)) @ weights(100, 24)

    assert assert_same_bits(function, type, [(2, 301), (3, 2), (1, 0)])


def test_a_result_that_others_read_ends_its_chain(always):
    def function(x):
        y = conv(conv(channels_first(x), 32), 40)
        return conv(depthwise(y), 32), y

    assert max(x.count(",") for x in assert_same_bits(function, "f32[n,h,w,24]", SIZES[:1])) < 3


def test_only_large_tensors_run_in_bands():
    target = replace(host(), tiling=replace(host().tiling, l2_bytes=512 << 10))
    compiled = Compiled(network(inverted_residual), "f32[n,h,w,24]", target=target, tracer=Tracer())
    assert "bands:" in compiled.program.interface.report
    compiled.check(n=1, h=9, w=9)
    assert not banded_launches(compiled.tracer)
    compiled.check(n=1, h=400, w=128)
    assert banded_launches(compiled.tracer)


@pytest.mark.usefixtures("always")
def test_the_bands_of_a_transposed_matrix_are_its_columns():
    def network(x):
        y = views.copy(x, order=(1, 0))
        return opset.transpose(opset.concat(-y, opset.absolute(y), axis=0), perm=(1, 0))

    assert assert_same_bits(network, "f32[3,n]", [(50,)])


@pytest.mark.parametrize("seed", range(120, 150))
def test_a_random_graph(always, seed):
    compiled = Compiled(random_network(seed), *TYPES, target=SMALL_CACHE, threads=3)
    for trial in range(5 * seed, 5 * seed + 5):
        arrays = compiled.inputs(trial, **random_sizes(trial))
        expected = bounds_of(compiled.reference, arrays)
        for ours, bounds in zip(compiled(*arrays), expected, strict=True):
            bounds.assert_holds(ours)
