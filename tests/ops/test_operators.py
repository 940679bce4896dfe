"""The operators against float64, on tensors of every layout."""

import math
import os

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from opweld import ops, opset
from opweld.dtypes import bf16
from opweld.ops.arrange.roles import ELEMENTWISE
from opweld.ops.catalogue import CATALOGUE
from opweld.opset.interpreter import interpret
from tests.support.harness import TOLERANCES, Compiled, assert_all_close, module_of
from tests.support.tensors import SIZES, SMALL, as_torch, broadcasting, call, laid_out, wide

FLOATS = ["float16", "bfloat16", "float32", "float64"]
EVERY_P = [0, 0.3, 0.5, 1, 1.5, 2, 3, 7, math.inf]
EXACT = "donot_use_mm_for_euclid_dist"


def examples(count):
    """Triton's interpreter, which runs some of these tests too, is given fewer."""
    return settings(max_examples=int(os.environ.get("OPWELD_EXAMPLES", count)))


def assert_near(results, expected, dtype, scale=None):
    scale = np.abs(expected).max(initial=0) if scale is None else scale
    for result in results:
        assert (result.dtype.name, result.shape) == (dtype, expected.shape)
        assert (np.abs(wide(result) - expected) <= TOLERANCES.get(dtype, 0) * scale).all()


@pytest.mark.parametrize("dtype", [*FLOATS, "complex64", "complex128"])
@examples(60)
@given(data=st.data(), n=SIZES | st.just(4200), m=SIZES | st.just(420))
def test_mv(dtype, data, n, m):
    a, x = data.draw(laid_out((n, m), dtype)), data.draw(laid_out((m,), dtype))
    scale = np.abs(wide(a)) @ np.abs(wide(x))
    assert_near(call(data, ops.mv, a, x), wide(a) @ wide(x), dtype, scale)


@pytest.mark.parametrize("dtype", [*FLOATS, "int32", "int64"])
@examples(60)
@given(
    data=st.data(),
    others=st.lists(SMALL, max_size=4),
    long=SIZES | st.just(700),
    channels=SIZES,
    data_format=st.sampled_from(["NHWC", "NCHW"]),
)
def test_bias_add_grad(dtype, data, others, long, channels, data_format):
    shape = list(data.draw(st.permutations([*others, long])))
    shape.insert(axis := 1 if data_format == "NCHW" else len(shape), channels)
    grad, axes = data.draw(laid_out(shape, dtype)), tuple(i for i in range(len(shape)) if i != axis)
    results = call(data, ops.bias_add_grad, grad, data_format)
    assert_near(results, wide(grad).sum(axes), dtype, np.abs(wide(grad)).sum(axes))


@pytest.mark.parametrize("shape", [(3_000_000, 3), (1, 3_000_000), (40_000, 70)])
@pytest.mark.parametrize("data_format", ["NHWC", "NCHW"])
def test_long_sums_keep_their_accuracy(shape, data_format):
    grad = np.full(shape, 0.1, np.float32)
    grad = np.ascontiguousarray(grad.T)[None] if data_format == "NCHW" else grad
    expected = shape[0] * float(np.float32(0.1))
    np.testing.assert_allclose(ops.bias_add_grad(grad, data_format), expected, rtol=2e-6)


@st.composite
def point_sets(draw, dtype):
    batch, c = tuple(draw(st.lists(SMALL, max_size=3))), draw(SIZES)
    rows = (draw(SIZES), draw(SIZES | st.just(140)))
    return [draw(laid_out((*draw(broadcasting(batch)), r, c), dtype)) for r in rows]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("p", EVERY_P)
@examples(25)
@given(data=st.data())
def test_cdist_and_its_gradient(dtype, p, data):
    x1, x2 = data.draw(point_sets(dtype))
    exact = torch.cdist(as_torch(x1), as_torch(x2), p, compute_mode=EXACT).numpy()
    if dtype == "float16" and exact.max(initial=0) > 6e4:
        return
    dist, _ = results = call(data, ops.cdist, x1, x2, p)
    assert_near(results, exact, dtype, exact)

    grad = data.draw(laid_out(dist.shape, data.draw(st.sampled_from([dtype, dtype, "float64"]))))
    dist = data.draw(st.sampled_from(results))
    operands = [as_torch(x) for x in (grad, x1, x2, exact)]
    if p == math.inf and dtype == "float32":  # which differences tie depends on their rounding
        operands = [x.float() for x in (*operands[:3], as_torch(dist))]
    expected = torch.ops.aten._cdist_backward(*operands[:3], p, operands[3]).double().numpy()
    if dtype == "float16" and np.abs(expected).max(initial=0) > 6e4:
        return
    scale = np.abs(expected).max(initial=0) * max(1, p if p < math.inf else 1)
    assert_near(call(data, ops.cdist_backward, grad, x1, x2, p, dist), expected, dtype, scale)


@pytest.mark.parametrize("c", [3, 30])
@pytest.mark.parametrize("p", EVERY_P[1:])
def test_the_gradient_is_the_finite_difference(p, c):
    random, step = np.random.default_rng(0), 1e-7
    x1, x2, grad = (random.standard_normal(shape) for shape in ((5, c), (2, 7, c), (2, 5, 7)))
    gradient = ops.cdist_backward(grad, x1, x2, p, ops.cdist(x1, x2, p)).sum(0)
    nudges = step * np.eye(x1.size).reshape(-1, 1, *x1.shape)
    rises = (ops.cdist(x1 + nudges, x2, p) - ops.cdist(x1 - nudges, x2, p)) * grad
    slopes = rises.sum((1, 2, 3)).reshape(x1.shape) / (2 * step)
    np.testing.assert_allclose(gradient, slopes, atol=1e-5 * np.abs(slopes).max())


@pytest.mark.parametrize(
    ("p", "distance", "gradient"),
    [
        (0.5, 19.928203, [2.577350, -2.577350, 0, 4.464102]),
        (1, 7, [1, -1, 0, 1]),
        (3, 3.802952, [0.622301, -0.622301, 0, 0.069145]),
        (math.inf, 3, [1, -1, 0, 0]),
    ],
)
@pytest.mark.parametrize("padding", [0, 20])
def test_known_values(p, distance, gradient, padding):
    x1 = np.tile(np.float32([3, -3, -0.0, 1] + [0] * padding), (9, 1))
    x2 = np.zeros_like(x1[:1])
    dist = ops.cdist(x1, x2, p)
    np.testing.assert_allclose(dist, distance, rtol=1e-6)
    result = ops.cdist_backward(np.ones_like(dist), x1, x2, p, dist)
    np.testing.assert_allclose(result, [gradient + [0] * padding] * 9, atol=2e-6)


@pytest.mark.parametrize("c", [3, 64, 600])
@pytest.mark.parametrize("p", [1.5, 2, 3])
def test_close_points_keep_their_accuracy(p, c):
    random = np.random.default_rng(0)
    centres = 1000 + 30 * random.standard_normal((5, c))
    spreads = 10.0 ** random.uniform(-3, 2, (200, 1))
    x = (centres[np.arange(200) % 5] + spreads * random.standard_normal((200, c))).astype("f4")
    exact, dist = torch.cdist(as_torch(x), as_torch(x), p, compute_mode=EXACT), ops.cdist(x, x, p)
    np.testing.assert_allclose(dist, exact, rtol=3e-6, atol=0)
    grad = random.uniform(0, 1, dist.shape).astype("f4")
    expected = torch.ops.aten._cdist_backward(as_torch(grad), as_torch(x), as_torch(x), p, exact)
    assert_near([ops.cdist_backward(grad, x, x, p, dist)], expected.numpy(), "float32")


@pytest.mark.parametrize("c", [3, 40])
@pytest.mark.parametrize("p", [2, 3, 2.5, 50, 1000])
@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_no_power_overflows(scale, p, c):
    x1, x2 = np.random.default_rng(0).standard_normal((2, 9, c))
    size = np.abs(x1[:, None] - x2)
    expected = size.max(-1) * ((size / size.max(-1, keepdims=True)) ** p).sum(-1) ** (1 / p)
    result = ops.cdist(np.float32(x1 * scale), np.float32(x2 * scale), p)
    np.testing.assert_allclose(result, expected * scale, rtol=1e-5)


def test_a_small_p_does_not_overflow():
    x = np.full((1, 100), 1e-10, np.float32)
    np.testing.assert_allclose(ops.cdist(x, 0 * x, 0.05), 1e30, rtol=1e-4)
    assert ops.cdist(x[:, :1], 0 * x[:, :1], 1e-50) == x[0, 0]


@pytest.mark.parametrize("c", [3, 40])
@pytest.mark.parametrize("p", [2, 3])
@pytest.mark.parametrize(("scale", "g"), [(1e-39, 1), (1e-36, 1e4), (1e36, 1e-8), (1e-25, 1)])
def test_the_gradient_at_extreme_scales(scale, g, p, c):
    random = np.random.default_rng(0)
    x1 = np.float32(scale * random.standard_normal((20, c)))
    x2 = np.float32(x1 * (1 + random.standard_normal((20, c)) * (1e-5 if scale == 1e-25 else 1)))
    dist, grad = ops.cdist(x1, x2, p), np.full((20, 20), g, np.float32)
    operands = map(as_torch, (grad, x1, x2))
    expected = torch.ops.aten._cdist_backward(*operands, p, as_torch(dist)).numpy()
    assert_near([ops.cdist_backward(grad, x1, x2, p, dist)], expected, "float32")


@pytest.mark.parametrize("c", [3, 40])
@pytest.mark.parametrize("p", EVERY_P)
@pytest.mark.parametrize("side", [0, 1])
def test_nan_propagates_and_stays_in_its_pairs(side, p, c):
    points = np.random.default_rng(0).standard_normal((2, 20, c)).astype("f4")
    points[side, 6, 1] = np.nan
    dist = ops.cdist(*points, p)
    assert np.isnan(dist).sum() == np.isnan(dist.take(6, side)).sum() == 20
    gradient = ops.cdist_backward(np.ones_like(dist), *points, p, dist)
    poisoned = np.isnan(gradient[:, 1])
    assert poisoned.tolist() == [p > 0 and (side == 1 or i == 6) for i in range(20)]


def test_the_workspace_does_not_grow_with_the_broadcast():
    def sizes(batch):
        x1, x2 = np.zeros((batch, 1, 50, 64), "f4"), np.zeros((batch, 60, 64), "f4")
        forward = ops.cdist.plan(x1, x2)
        backward = ops.cdist_backward.plan(forward.out, x1, x2, 2, forward.out)
        return forward.workspace_size, backward.workspace_size

    assert sizes(1) == sizes(30)


def reference(name, arrays, **attributes):
    types = (f"f64[{','.join(map(str, x.shape))}]" for x in arrays)
    module = module_of(lambda *operands: getattr(opset, name)(*operands, **attributes), *types)
    return interpret(module, {f"x{i}": wide(x) for i, x in enumerate(arrays)})["out0"]


@pytest.mark.parametrize(
    "name", [name for name, spec in CATALOGUE.items() if spec.arrangement is ELEMENTWISE]
)
@examples(6)
@given(data=st.data(), outer=st.lists(SMALL, max_size=3), inner=SIZES)
def test_elementwise(name, data, outer, inner):
    spec = CATALOGUE[name]
    variant = next((v for v in spec.variants if "float32" in str(v)), spec.variants[0])
    shapes = [data.draw(broadcasting((*outer, inner))) for _ in spec.operands]
    arrays = [
        data.draw(laid_out(shape, port.dtype.full_name))
        for shape, port in zip(shapes, variant.inputs, strict=True)
    ]
    types = (
        f"{p.dtype}[{','.join(map(str, s))}]" for p, s in zip(variant.inputs, shapes, strict=True)
    )
    module = module_of(lambda *xs: spec.definition(*xs, **spec.defaults), *types)
    (expected,) = interpret(module, {f"x{i}": x for i, x in enumerate(arrays)}).values()
    assert_all_close(call(data, getattr(ops, name), *arrays), [expected] * 2)


@pytest.mark.parametrize(
    "name", ["softmax", "log_softmax", "layer_norm", "rms_norm", "reduce_sum", "reduce_max", "mean"]
)
@examples(25)
@given(data=st.data(), outer=st.lists(SMALL, max_size=3), long=SIZES)
def test_rows(name, data, outer, long):
    shape = tuple(data.draw(st.permutations([*outer, long])))
    axes = tuple(data.draw(st.sets(st.integers(0, len(shape) - 1))))
    shapes = [shape, *(data.draw(broadcasting(shape)) for _ in CATALOGUE[name].operands[1:])]
    arrays = [data.draw(laid_out(each, "float64")) for each in shapes]
    options = {"axes": axes} | ({"eps": data.draw(st.floats(0.01, 1))} if "norm" in name else {})
    expected = reference(name, arrays, **options)
    for result in call(data, getattr(ops, name), *arrays, **options):
        np.testing.assert_allclose(result, expected, atol=1e-11, strict=True)


@pytest.mark.parametrize("name", ["matmul", "linear", "attention", "bias_add", "batch_norm"])
@examples(25)
@given(data=st.data(), batch=st.lists(SMALL, max_size=3), m=SIZES, k=SIZES, n=SIZES)
def test_layers(name, data, batch, m, k, n):
    batch, other = tuple(batch), data.draw(broadcasting(tuple(batch)))
    shapes, options = {
        "matmul": ([(*data.draw(broadcasting(batch)), m, k), (*other, k, n)], {}),
        "linear": ([(*batch, m, k), (k, n), (n,)], {}),
        "attention": (
            [
                (*batch, m, k),
                (*other, n, k),
                (*other, n, 5),
                data.draw(broadcasting((*batch, m, n))),
            ],
            {"scale": 0.25},
        ),
        "bias_add": ([(m, k, *batch), (k,)], {}),
        "batch_norm": ([(m, k, *batch), *[(k,)] * 4], {"eps": 9.0}),
    }[name]
    arrays = [data.draw(laid_out(shape, "float32")) for shape in shapes]
    expected = reference(name, arrays, **options)
    assert_near(call(data, getattr(ops, name), *arrays, **options), expected, "float32", 10)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_windows_agree_with_pytorch(memory_format):
    functional = torch.nn.functional
    x = torch.randn(2, 6, 11, 9).contiguous(memory_format=memory_format)
    w, padded = torch.randn(6, 3, 3, 3), {"before": 1, "after": 1}
    for ours, theirs in [
        (ops.conv(x, w, groups=2, **padded), functional.conv2d(x, w, padding=1, groups=2)),
        (ops.conv(x, w[:, :1], groups=6), functional.conv2d(x, w[:, :1], groups=6)),
        (ops.conv_transpose(x, w, strides=2), functional.conv_transpose2d(x, w, stride=2)),
        (ops.max_pool(x, window=3, strides=2, **padded), functional.max_pool2d(x, 3, 2, 1)),
        (ops.average_pool(x, window=(2, 3)), functional.avg_pool2d(x, (2, 3), 1)),
    ]:
        torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=0)
        assert ours.is_contiguous(memory_format=memory_format)


def test_defaults_and_numbers():
    x, functional = torch.randn(3, 5, 8), torch.nn.functional
    torch.testing.assert_close(ops.layer_norm(x), functional.layer_norm(x, (8,)))
    torch.testing.assert_close(
        ops.attention(x, x, x), functional.scaled_dot_product_attention(x, x, x)
    )
    torch.testing.assert_close(ops.reduce_sum(x), x.sum().reshape(1, 1, 1))
    torch.testing.assert_close(ops.sub(1, x), 1 - x)
    torch.testing.assert_close(ops.where(x > 0, x, 2), torch.where(x > 0, x, 2))


def test_one_binary_serves_every_rank_format_and_p(compiles):
    points = np.ones((2, 3), np.float32)
    ops.bias_add_grad(points), ops.cdist(points, points, 1.7), ops.layer_norm(points)
    before = len(compiles)
    for rank in range(2, 7):
        grad = torch.randn([3, 4, 5, 2, 3, 2][:rank])
        for x in (grad, grad.movedim(1, -1).contiguous().movedim(-1, 1), grad[..., ::2]):
            others = range(2, rank)
            torch.testing.assert_close(ops.bias_add_grad(x, "NCHW"), x.sum((0, *others)))
            torch.testing.assert_close(ops.bias_add_grad(x, "NHWC"), x.sum(tuple(range(rank - 1))))
    ops.cdist(np.ones((2, 1, 4, 7), np.float32), np.ones((3, 5, 7), np.float32), 4.2)
    ops.layer_norm(np.ones((2, 3, 4), np.float32), eps=0.1)
    assert len(compiles) == before


def test_channels_last_needs_no_conversion():
    def layers(x, w):
        geometry = dict.fromkeys(("strides", "dilations", "before", "after"), (1, 1))
        y = opset.conv(opset.relu(x), w, groups=1, **geometry)
        return opset.bias_add_grad(opset.relu(y), data_format="NCHW")

    compiled = Compiled(layers, "f32[n,8,9,9]", "f32[20,8,1,1]")
    compiled.check(n=3)
    assert set(compiled.kernels) == {"max", "pack", "packed_conv + max", "bias_add_grad"}

    x = torch.randn(2, 8, 9, 9).contiguous(memory_format=torch.channels_last)
    convolution = ops.conv.plan(x, torch.randn(20, 8, 1, 1))
    activation = ops.relu.plan(convolution.out)
    for executor in (convolution, activation, ops.bias_add_grad.plan(activation.out, "NCHW")):
        assert "copies" not in executor._plan.program.interface.report


def test_bfloat16_from_both_libraries():
    a, x = torch.randn(5, 40).bfloat16(), torch.randn(40).bfloat16()
    arrays = [each.float().numpy().astype(bf16.numpy) for each in (a, x)]
    assert ops.mv(a, x).dtype is torch.bfloat16
    assert ops.mv(a, x).float().tolist() == ops.mv(*arrays).astype("f4").tolist()
    torch.testing.assert_close(ops.mv(a, arrays[1]), a @ x)


def test_lazy_conjugates_and_negations():
    a, x = torch.randn(7, 7, dtype=torch.complex64), torch.randn(7, dtype=torch.complex64)
    for left, right in ((a.mH, x), (a, x.conj()), (a.conj(), x.conj()), (a.conj().imag, x.real)):
        torch.testing.assert_close(ops.mv(left, right), left @ right)
    executor = ops.mv.plan(a.mH, x, out=torch.empty_like(x).conj())
    a += 1
    torch.testing.assert_close(executor.run(), a.mH @ x)


class Foreign:
    """A tensor of a library that speaks only DLPack."""

    def __init__(self, tensor):
        self.tensor = tensor
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    def __array_namespace__(self):
        return self

    def from_dlpack(self, source):
        return Foreign(torch.from_dlpack(source))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_other_dlpack_tensors(dtype):
    a, x, out = (torch.randn(shape).to(dtype) for shape in ((4, 6), (6,), (4,)))
    torch.testing.assert_close(ops.mv(Foreign(a), Foreign(x)).tensor, a @ x)
    ops.mv(Foreign(a), x, out=Foreign(out))
    torch.testing.assert_close(out, a @ x)


@pytest.mark.parametrize("name", ["mv long", "bias gradient", "cdist wide", "cdist gradient 2"])
def test_results_do_not_depend_on_the_thread_count(name):
    from tests.kernels.test_kernels import CASES

    one, *others = (Compiled(*CASES[name], threads=threads) for threads in (1, 2, 7))
    arrays = one.inputs(n=203, m=150)
    for compiled in others:
        assert_all_close(compiled(*arrays), one(*arrays), looser=0)
