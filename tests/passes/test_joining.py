"""Kernels write into their part of a concat or a pad, and read slices where they lie."""

import numpy as np
import pytest

from opweld import Error, opset
from opweld.dtypes import f32
from opweld.opset.indexing import update_slice, wide_concat
from opweld.opset.views import chunks
from tests.compiler.test_foundations import counted
from tests.support.fences import Fences
from tests.support.harness import Compiled

SAME = {"strides": (1, 1), "dilations": (1, 1)}
MODES = ["constant", "edge", "reflect", "wrap"]


def layer(x, outputs, taps=1, groups=1):
    shape = (outputs, x.shape[1] // groups, taps, taps)
    w = opset.literal(np.random.default_rng(shape).uniform(-0.2, 0.2, shape), f32)
    margins = dict.fromkeys(["before", "after"], (taps // 2,) * 2)
    return opset.relu(opset.conv(x, w, groups=groups, **SAME, **margins))


def pooled(x):
    return opset.max_pool(x, window=(3, 3), before=(1, 1), after=(1, 1), **SAME)


def split_and_join(x):
    pieces = chunks(layer(x, 64), 1, [32, 32])
    for step in (lambda y: layer(y, 32, 3) + y, lambda y: layer(y, 32, 3, 32), pooled):
        pieces.append(step(pieces[-1]))
    return opset.concat(*pieces, layer(pieces[-1], 61, 5), axis=1)


def densely_connected(x):
    pieces = [layer(x, 64)]
    for _ in range(3):
        pieces.append(layer(opset.concat(*pieces, axis=1), 32, 3))
    return opset.concat(*pieces, axis=1)


def cropped(x):
    y = layer(x, 32)
    return layer(opset.narrow(y, axis=3, start=1, count=y.shape[3] - 1), 32, 3)


@pytest.mark.parametrize("network", [split_and_join, densely_connected, cropped])
@pytest.mark.parametrize("sizes", ["2,16,13,9", "b,16,n,m"])
def test_convolutions_share_a_buffer(network, sizes):
    compiled = Compiled(lambda x: layer(network(x), 16), f"f32[{sizes}]", tracer=Fences())
    for b, n, m in ((2, 11, 7), (1, 1, 2), (0, 3, 3)):
        compiled.check(b=b, n=n, m=m)
    assert "concat" not in compiled.kernels
    assert compiled.kernels["copy"] <= 2  # to channels-last, and back


def test_products_write_their_columns_and_read_a_split():
    def network(x, w):
        left, right = chunks(opset.tanh(x), 1, [20, 20])
        return opset.concat(left @ w, right @ w, axis=1)

    compiled = Compiled(network, "f32[n,40]", "f32[20,33]", tracer=Fences())
    compiled.check(n=9)
    assert not {"concat", "copy"} & set(compiled.kernels)


@pytest.mark.parametrize("mode", MODES)
def test_a_kernel_writes_the_middle_of_a_pad(mode):
    def network(x):
        y = opset.tanh(x)
        return opset.pad(y, opset.literal(2, f32), before=(4, 0), after=(1, 3), mode=mode), -y

    compiled = Compiled(network, "f32[n,m]")
    for n, m in ((1, 1), (3, 2), (70, 333)):
        compiled.check(n=n, m=m)
    assert "workspace: 0 buffers" in compiled.program.interface.report


def test_a_concat_that_is_updated_leaves_its_pieces_alone():
    def network(x):
        y = opset.tanh(x)
        return update_slice(opset.concat(y, -x, axis=0), x, axis=0, start=0) * 2, y + 1

    Compiled(network, "f32[n,32]").check(n=3)


def test_a_loop_joins_parts_of_the_value_that_it_replaces():
    def step(y):
        top, rest = chunks(y, 0, [1, 4])
        return [opset.concat(opset.tanh(rest), top + 1, axis=0)]

    compiled = Compiled(lambda trips, x: counted(trips, [x], step), "i64[]", "f32[5,32]")
    for trips in (0, 1, 4):
        compiled.check(np.int64(trips), compiled.inputs()[1])
    assert "concat" not in compiled.kernels


def test_many_pieces_share_a_kernel_and_are_checked_before_any_is_written():
    def network(count, x):
        wide = opset.broadcast_to(opset.literal(1, f32), shape=(1, opset.size_of(count)))
        return opset.concat(x, wide, *[x] * 30, axis=0) * 2

    compiled = Compiled(lambda count, x: network(count + 1, x), "i64[]", "f32[3,70]")
    compiled.check(np.int64(69), x := compiled.inputs()[1])
    assert "of 4 distinct" in compiled.program.interface.report
    with pytest.raises(Error, match="concat: sizes differ"):
        compiled(np.int64(1 << 20), x)


@pytest.mark.parametrize("axis", [0, 1])
def test_many_pieces_each_of_its_own_size(axis):
    types = [f"f32[n{i},3]" if axis == 0 else f"f32[3,n{i}]" for i in range(70)]
    compiled = Compiled(lambda *pieces: wide_concat(pieces, axis), *types)
    arrays = compiled.inputs(**{f"n{i}": i % 5 for i in range(70)})
    np.testing.assert_array_equal(compiled(*arrays)[0], np.concatenate(arrays, axis))
