"""Each kind of wrong answer that other runtimes have given, against ONNX's reference evaluator.

Overridden initializers and loading are in test_onnx_reader.py, and aliasing in test_torch.py.
"""

import numpy as np
import pytest

import opweld
from tests.support.harness import assert_all_close, load_text, onnx_model
from tests.support.onnx_cases import by_reference, floats, integers

F32, LOWEST = np.float32, -(2**63)
NORM = {name: abs(floats(4)) + 0.1 for name in ("gain", "bias", "mean", "var")}

# By kind: the nodes, their input, and the initializers.
CASES = {
    "precondition": [
        ("t = Transpose<perm=[1,0,2]>(x) y = MatMul(t, w)", floats(3, 3, 3), {"w": floats(3, 3)}),
        ("t = Transpose<perm=[1,2,0]>(x) y = Transpose<perm=[1,2,0]>(t)", floats(3, 3, 3), {}),
        (
            "s = MatMul(x, k) p = Softmax<axis=1>(s) y = MatMul(p, k)",
            floats(2, 4, 4),
            {"k": floats(2, 4, 4)},
        ),
        (
            "c = Conv<group=2>(x, w) y = BatchNormalization(c, gain, bias, mean, var)",
            floats(2, 4, 3),
            NORM | {"w": floats(4, 2, 1)},
        ),
        (
            "c = ConvTranspose<group=4>(x, w) y = BatchNormalization(c, gain, bias, mean, var)",
            floats(2, 4, 3),
            NORM | {"w": floats(4, 1, 2)},
        ),
        (
            "g = Gemm<alpha=2.0, beta=3.0>(x, w, gain) "
            "y = BatchNormalization(g, gain, bias, mean, var)",
            floats(2, 4),
            NORM | {"w": floats(4, 4)},
        ),
        (
            "p = Pad(x, pads) y = MaxPool<kernel_shape=[2]>(p)",
            -abs(floats(1, 2, 4)),
            {"pads": [0, 0, 1, 0, 0, 1]},
        ),
        (
            "p = Pad(x, pads) y = AveragePool<kernel_shape=[3], pads=[1,1]>(p)",
            floats(1, 2, 4),
            {"pads": [0, 0, 1, 0, 0, 1]},
        ),
        ("i = Cast<to=6>(x) y = Cast<to=1>(i)", floats(9) * 9, {}),
        ("h = Cast<to=10>(x) f = Cast<to=1>(h) y = Sub(x, f)", floats(9), {}),
        ("b = Cast<to=3>(x) y = Cast<to=7>(b)", integers(-999, 999, 9), {}),
        ("q = QuantizeLinear(x, s) y = DequantizeLinear(q, s)", floats(9) * 40, {"s": F32(0.3)}),
    ],
    "indexing": [
        ("y = Gather<axis=-1>(x, i)", floats(2, 5), {"i": [[-1, -5], [0, 4]]}),
        ("y = GatherElements<axis=-1>(x, i)", floats(2, 5), {"i": [[-1, -5], [0, 4]]}),
        (
            "y = Slice(x, a, b, axis, step)",
            floats(9),
            {"a": [-2], "b": [LOWEST], "axis": [-1], "step": [-3]},
        ),
        ("y = Slice(x, a, b)", floats(9), {"a": [5], "b": [2]}),
        ("y = Resize(x, , s)", floats(1, 8), {"s": F32([1, 0.5])}),
        (
            "y = MaxPool<kernel_shape=[2], strides=[2], pads=[1,1], ceil_mode=1>(x)",
            floats(1, 2, 5),
            {},
        ),
        ("y = AveragePool<kernel_shape=[3], strides=[2], ceil_mode=1>(x)", floats(1, 2, 6), {}),
    ],
    "empty": [
        ("y = MatMul(x, w)", floats(16, 0), {"w": floats(0, 16)}),
        ("y = ReduceSum(x, a)", floats(3, 0), {"a": [1]}),
        ("y = ReduceMax<axes=[1]>(x)", floats(3, 0), {}),
        ("y = Concat<axis=1>(x, w)", floats(3, 0), {"w": floats(3, 2)}),
        ("y = NonZero(x)", floats(3, 0), {}),
        ("y = CumSum(x, a)", floats(3, 0), {"a": 1}),
    ],
    "integers": [
        ("y = Mod(x, d)", np.array([2**62 + 1, -(2**62) - 1, LOWEST]), {"d": [7, 7, -1]}),
        ("y = ReduceSum(x)", np.array([2**62, 1, 2]), {}),
        ("y = Max(x, d)", np.array([2**62, 2**62 + 1]), {"d": [2**62 + 1, 2**62]}),
        ("y = MatMul(x, w)", np.array([[2**31 + 1, 3]]), {"w": [[2**31 + 1], [1]]}),
    ],
    "floats": [
        (node, F32([[np.nan, 1, -1], [2, np.nan, 0]]), {"w": F32(0.5)})
        for node in (
            "y = Relu(x)",
            "y = Max(w, x)",
            "y = Min(x, w)",
            "y = Clip(x, w)",
            "y = ReduceMax<axes=[0]>(x)",
            "y = Sign(x)",
        )
    ],
}


@pytest.mark.parametrize("declared", ["static", "symbolic"])
@pytest.mark.parametrize(
    ("nodes", "x", "weights"),
    [pytest.param(*case, id=kind) for kind, cases in CASES.items() for case in cases],
)
def test_against_the_reference(nodes, x, weights, declared):
    sizes = ",".join(str(n) if declared == "static" else f"n{i}" for i, n in enumerate(x.shape))
    dtype = "float" if x.dtype == F32 else "int64"
    model = onnx_model(f"({dtype}[{sizes}] x) => (y) {{ {nodes} }}", 17, **weights)
    if "Quantize" in nodes:
        model.opset_import[0].version = 21
    with np.errstate(all="ignore"):
        expected = by_reference(model, {"x": x})
    assert_all_close(opweld.load(model.SerializeToString()).run({"x": x}).values(), expected)


@pytest.mark.parametrize("operator", ["Softmax", "LogSoftmax", "Hardmax"])
def test_old_opsets_flatten(operator):
    x, graph = floats(2, 3, 4), f"(float[] x) => (float[] y) {{ y = {operator}(x) }}"
    (old,), (new,) = (
        load_text(graph, opset).run({"x": y}).values()
        for opset, y in ((11, x), (13, x.reshape(2, 12)))
    )
    assert_all_close([old.reshape(2, 12)], [new])


@pytest.mark.parametrize("operator", ["Div", "Mod"])
def test_integer_division_is_exact_and_never_traps(operator):
    model = load_text(f"(int64[n] a, int64[n] b) => (int64[n] y) {{ y = {operator}(a, b) }}")
    (y,) = model.run({"a": [2**62 + 3, LOWEST], "b": [2, -1]}).values()
    assert y.tolist() == {"Div": [2**61 + 1, LOWEST], "Mod": [1, 0]}[operator]
    with pytest.raises(opweld.Error, match="integer division by zero"):
        model.run({"a": [1], "b": [0]})


@pytest.mark.parametrize(
    "node",
    [
        "InstanceNormalization(x, one, zero)",
        "LayerNormalization(x, one)",
        "MeanVarianceNormalization<axes=[2]>(x)",
        "GroupNormalization<num_groups=1>(x, one, zero)",
    ],
)
def test_variance_of_large_values_does_not_cancel(node):
    model = load_text(
        f"(float[1,1,n] x) => (float[] y) {{ y = {node} }}", 21, one=F32([1]), zero=F32([0])
    )
    np.testing.assert_allclose(
        model.run({"x": [[[9999, 10001] * 20]]})["y"], [[[-1, 1] * 20]], 1e-4
    )


def test_a_fully_masked_attention_row_is_as_the_standard_has_it():
    graph = "(float[1,2,3,4] q, bool[3,3] mask) => (float[] y) { y = Attention(q, q, q, mask) }"
    model, feeds = (
        onnx_model(graph, 23),
        {"q": floats(1, 2, 3, 4), "mask": np.tri(3, k=-1, dtype=bool)},
    )
    ours = opweld.load(model.SerializeToString()).run(feeds).values()
    assert_all_close(ours, by_reference(model, feeds))


@pytest.mark.parametrize(("trips", "expected"), [(0, 10), (3, 40)])
def test_a_body_shadows_an_outer_name(trips, expected):
    """The reference evaluator gets this wrong too."""
    graph = """(float x, int64 trips, float[n] rows)
    => (float y, float x, float last, float[n] before) {
        y = Loop<body = b (int64 i, bool c, float x) => (bool c, float z) {
            z = Add(x, w)
        }>(trips, , w)
        last, before = Scan<num_scan_inputs=1,
            body = s (float w, float x) => (float x, float w) {}>(w, rows)
    }"""
    outputs = load_text(graph, w=F32(10)).run(
        {"x": 1, "trips": trips, "rows": F32([5, 6, 7][:trips])}
    )
    assert [y.tolist() for y in outputs.values()] == [
        expected,
        1,
        [10, 5, 6, 7][trips],
        [10, 5, 6][:trips],
    ]
