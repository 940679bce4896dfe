"""Weights of float16 and bfloat16 stay in 16 bits, whether or not the model casts them."""

import math

import numpy as np
import pytest

from opweld import opset
from opweld.dtypes import bf16, f16, f32, i64
from opweld.opset import recurrent
from tests.kernels.test_kernels import conv, fenced, geometry
from tests.support.harness import load_text, operations


def siblings(x, weight):
    return [x @ opset.swap_last(weight(n, 160)) for n in (96, 192)]


def embedding(x, weight):
    return opset.gather(weight(500, 64), opset.cast(opset.less(x, 0), to=i64), axis=0)


def scaled_conv(x, weight):
    return conv(stride=2)(x, weight(96, 64, 3, 3)) * weight(96, 1, 1)


def transposed_conv(x, weight):
    return opset.conv_transpose(x, weight(64, 96, 2, 2), groups=1, **geometry(stride=2))


def lstm(x, weight):
    projections = [recurrent.Projection(weight(1, 512, n), weight(1, 512)) for n in (160, 128)]
    states = [weight(1, 2, 128)] * 2
    return recurrent.recurrent_layer("iofc", x, states, projections, None, [False])


LAYERS = {
    "products": (siblings, "n,160"),
    "embedding": (embedding, "n"),
    "convolution": (scaled_conv, "1,64,n,7"),
    "winograd": (lambda x, weight: conv()(x, weight(64, 64, 3, 3)), "1,64,n,98"),
    "planar": (lambda x, weight: conv()(x, weight(3, 5, 7, 7)), "1,5,n,98"),
    "transposed": (transposed_conv, "1,64,n,3"),
    "recurrent": (lstm, "n,2,160"),
}


@pytest.mark.parametrize(("stored", "dtype"), [(f16, f16), (bf16, bf16), (f16, f32)], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_weights_stay_small(name, stored, dtype):
    (layer, shape), sizes = LAYERS[name], {}

    def weight(*shape):
        array = np.random.default_rng(shape).standard_normal(shape) / 16
        sizes[shape] = math.prod(shape) * stored.bytes
        return opset.as_dtype(opset.constant(value=array.astype(stored.numpy)), dtype)

    compiled = fenced(lambda x: layer(x, weight), f"{dtype}[{shape}]")
    assert sum(each.nbytes for each in compiled.image.weights) <= 1.1 * sum(sizes.values())
    if name == "winograd" and stored is f16:
        assert "winograd_conv" in operations(compiled.module)
    for n in 7, 70:
        compiled.check(n=n)


@pytest.mark.parametrize("columns", [40, 400])
def test_a_bias_is_added_before_the_sums_are_rounded(columns):
    w, bias = np.ones((64, columns), np.float16), np.full(columns, -2048, np.float16)
    graph = f"(float16[n, 64] x) => (float16[n, {columns}] y) {{ y = Gemm(x, w, bias) }}"
    x = np.float16([[2048, 0.5, *[0] * 62]] * 70)
    np.testing.assert_array_equal(load_text(graph, w=w, bias=bias).run({"x": x})["y"], 0.5)
