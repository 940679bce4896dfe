"""What the operator library and the other front ends will lean on."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import opweld
from opweld import opset
from opweld.dtypes import boolean, f32, i64
from tests.support.harness import Compiled, load_text, onnx_model

BASE = np.random.default_rng(0).standard_normal((600, 900), np.float32)


@pytest.mark.parametrize(
    "view",
    [BASE[::2, 1::3], BASE.T, BASE[::-1, ::-1], BASE[5:, 7:], np.broadcast_to(BASE[0], (600, 900))],
    ids=["stepped", "transposed", "reversed", "offset", "broadcast"],
)
def test_a_strided_input_is_read_in_place(view):
    model = load_text("(float[n,m] x) => (float[1,1] y) { s = Mul(x, x) y = ReduceMean(s) }")
    tracemalloc.start()
    executor = model.plan({"x": view})
    result = executor.run()["y"]
    _, most_allocated = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert result.item() == pytest.approx(np.mean(view.astype(float) ** 2), 1e-6)
    assert executor.workspace_size <= 1024  # the totals of the segments that threads share
    assert most_allocated < view.size
    assert "copies" not in model.report()


def test_an_executor_sees_changes_to_its_strided_input():
    base = np.zeros((4, 6), np.float32)
    executor = load_text("(float[n,m] x) => (float[n,m] y) { y = Neg(x) }").plan({"x": base.T[::2]})
    base[3, 4] = 5
    assert executor.run()["y"][2, 3] == -5


@pytest.mark.parametrize("flag", ["transA", "transB"])
def test_matmul_of_two_run_time_operands_with_one_transposed(flag):
    graph = f"(float[p,q] a, float[r,s] b) => (float[m,n] y) {{ y = Gemm<{flag}=1>(a, b) }}"
    a, b = BASE[:70, :130], BASE[100:230, :45]
    feeds = {"a": a.T.copy(), "b": b} if flag == "transA" else {"a": a, "b": b.T.copy()}
    hints = {name: x.shape for name, x in feeds.items()}
    model = opweld.load(onnx_model(graph).SerializeToString(), hints=hints)
    np.testing.assert_allclose(model.run(feeds)["y"], a.astype(float) @ b, atol=1e-4)
    assert "copies" not in model.report()


def test_bfloat16_matmul_accumulates_in_float32():
    model = load_text(
        "(bfloat16[m,k] a, bfloat16[k,n] b) => (bfloat16[m,n] y) { y = MatMul(a, b) }"
    )
    a, b = (np.round(x * 3).astype(ml_dtypes.bfloat16) for x in (BASE[:20], BASE.T[:, :33]))
    exact = a.astype(float) @ b.astype(float)  # whole numbers, which float32 sums exactly
    np.testing.assert_array_equal(model.run({"a": a, "b": b})["y"], exact.astype(a.dtype))


def test_nonzero_feeds_further_work():
    model = load_text(
        """(float[n] x, float[n,3] rows) => (float[k,2] y, int64 count) {
            found = NonZero(x)
            index = Squeeze(found, zero)
            picked = Gather(rows, index)
            product = MatMul(picked, w)
            y = Relu(product)
            count = Size(index)
        }""",
        zero=[0],
        w=BASE[:3, :2],
    )
    for x in ([0, 2, 0, -1, 3], [0, 0], []):
        x, rows = np.float32(x), BASE[: len(x), :3]
        executor = model.plan({"x": x, "rows": rows})
        assert executor.allocates and executor.outputs["y"] is None
        outputs = executor.run()
        np.testing.assert_allclose(
            outputs["y"], np.maximum(rows[x != 0] @ BASE[:3, :2], 0), atol=1e-6
        )
        assert outputs["count"] == np.count_nonzero(x)


def test_a_loop_whose_carried_value_grows():
    model = load_text(
        """(int64 trips, float[2] start) => (float[n] sequence) {
            sequence = Loop<body = step (int64 i, bool on, float[m] so_far)
                    => (bool go, float[l] more) {
                go = Identity(on)
                tail = Slice(so_far, from, to)
                next = ReduceSum(tail)
                more = Concat<axis=0>(so_far, next)
            }>(trips, , start)
        }""",
        **{"from": [-2], "to": [2**63 - 1]},
    )
    for trips in (8, 0, 1):
        (sequence,) = model.run({"trips": trips, "start": [1, 1]}).values()
        assert sequence.tolist() == [1, 1, 2, 3, 5, 8, 13, 21, 34, 55][: trips + 2]


def counted(trips, initial, body):
    """A loop of `trips` trips."""
    zero = opset.literal(0, i64)

    def step(i, *carried):
        return [opset.less(i + 1, trips), i + 1, *body(*carried)]

    return opset.loop(opset.less(zero, trips), [zero, *initial], step)[1:]


@pytest.mark.parametrize("trips", [0, 1, 2, 5])
def test_carried_values_may_swap_repeat_and_come_from_outside(trips):
    def network(n, a, b):
        return counted(n, [a, b, a, a], lambda p, q, r, s: [q, p + q, q, b])

    compiled = Compiled(network, "i64[]", "f32[n]", "f32[n]")
    compiled.check(np.int64(trips), BASE[0, :19], BASE[1, :19])
    assert not compiled.program.interface.allocates


@pytest.mark.parametrize("flag", [True, False])
def test_branches_may_differ_in_size_inside_a_loop(flag):
    def network(n, condition, x):
        def step(y):
            return opset.branch(condition, lambda: [opset.concat(y, x, axis=0)], lambda: [y * 2])

        return [opset.exp(counted(n, [x], step)[0])]

    Compiled(network, "i64[]", "bool[]", "f32[n]").check(np.int64(3), flag, BASE[0, :5])


def test_a_check_inside_a_region_fails_only_if_it_runs():
    def network(condition, x):
        def risky():
            table, index = opset.literal([1, 2], f32), opset.literal([7], i64)
            return [opset.gather(table, index, axis=0) + opset.reshape(x, shape=(1,))]

        return opset.branch(condition, risky, lambda: [x])

    compiled = Compiled(network, "bool[]", "f32[n]")
    compiled.check(False, BASE[0, :3])
    with pytest.raises(opweld.Error, match="index 7 is out of range for size 2"):
        compiled(True, BASE[0, :1])


@pytest.mark.parametrize(("n", "m"), [(1, 20), (20, 1), (20, 20), (1, 1), (0, 1)])
def test_sizes_not_known_to_be_equal_broadcast_at_run_time(n, m):
    Compiled(
        lambda a, b: (a + b, a @ opset.swap_last(b)),
        "f32[n,2,n]",
        "f32[m,2,m]" if n == m else "f32[m,2,n]",
    ).check(n=n, m=m)
    Compiled(lambda a, b: a * 2 + b, "f32[3,n]", "f32[m]").check(n=n, m=m)


def test_a_scalar_made_from_sizes_is_used_inside_a_region():
    def network(trips, x):
        root = opset.sqrt(opset.tensor_of(x.shape[0], f32))
        return counted(trips, [x], lambda y: [y / root])

    Compiled(network, "i64[]", "f32[n]").check(np.int64(2), BASE[0, :9])


@pytest.mark.parametrize("source", [lambda s: s, lambda s: s * 2 - s], ids=["planned", "computed"])
def test_a_negative_number_is_never_taken_for_a_size(source):
    def network(s, x):
        return opset.concat(opset.iota(count=opset.size_of(source(s), signed=False)), x, axis=0)

    compiled = Compiled(network, "i64[]", "i64[2]")
    with pytest.raises(opweld.Error, match="the size -2 is negative"):
        compiled(-2, [5, 6])
    assert compiled.check(2, [5, 6])[0].tolist() == [0, 1, 5, 6]


def test_a_shape_whose_product_wraps_around_is_refused():
    model = load_text(
        "(float[4] x, int64[2] s) => (float y) { r = Reshape(x, s) y = ReduceSum(r) }"
    )
    with pytest.raises(opweld.Error, match="too many elements"):
        model.run({"x": [1, 2, 3, 4], "s": [2**62 + 1, 4]})


def test_sizes_learnt_late_still_fit_the_regions_that_declared_them():
    def network(flag, x, y):
        (known,) = opset.branch(opset.literal(True, boolean), lambda: [y], lambda: [x])
        first, second = (lambda z=z: [opset.concat(x, z, axis=0)] for z in (known, x))
        return opset.branch(flag, first, second)

    Compiled(network, "bool[]", "f32[2,n]", "f32[2,5]").check(True, BASE[:2, :5], BASE[2:4, :5])
