"""The CUDA back end through the public calls, on a GPU or in Triton's interpreter.

test_cuda.py runs these in the interpreter, and `python -m benchmarks.gpu` on a GPU.
"""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import opweld.torch
from opweld import Error, Status, Stream, ops
from tests.ops import test_operators
from tests.ops.test_operators import (  # noqa: F401  (the CPU's tests)
    EXACT,
    FLOATS,
    assert_near,
    examples,
    test_a_small_p_does_not_overflow,
    test_bias_add_grad,
    test_cdist_and_its_gradient,
    test_close_points_keep_their_accuracy,
    test_known_values,
    test_long_sums_keep_their_accuracy,
    test_mv,
    test_nan_propagates_and_stays_in_its_pairs,
    test_no_power_overflows,
    test_the_gradient_at_extreme_scales,
    test_the_gradient_is_the_finite_difference,
    test_the_workspace_does_not_grow_with_the_broadcast,
)
from tests.support.devices import DEVICE, MirroredOps, hasten_the_interpreter
from tests.support.harness import TOLERANCES
from tests.support.tensors import SIZES, SMALL, broadcasting, call, laid_out, wide

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter")
needs_a_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="the interpreter has no such thing")
INVALID = Status.INVALID_ARGUMENT


@pytest.fixture(autouse=True, scope="module")
def mirrored():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(test_operators, "ops", MirroredOps())
        if DEVICE == "cpu":
            hasten_the_interpreter(patch)
        yield


def noise(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, generator=torch.manual_seed(len(shape))).to(DEVICE)


def new_workspace(executor):
    return torch.empty(executor.workspace_size, dtype=torch.uint8, device=DEVICE)


def assert_close(result, exact, tolerance=1e-5):
    assert (result.device, result.shape) == (exact.device, exact.shape)
    assert (result - exact).abs().max() <= tolerance * exact.abs().max()


@pytest.mark.parametrize("dtype", FLOATS)
@examples(25)
@given(data=st.data(), batch=st.lists(SMALL, max_size=3), m=SIZES, k=SIZES, n=SIZES)
def test_matmul(dtype, data, batch, m, k, n):
    a, b = (
        data.draw(laid_out((*data.draw(broadcasting(tuple(batch))), *core), dtype))
        for core in ((m, k), (k, n))
    )
    scale = np.abs(wide(a)) @ np.abs(wide(b))
    assert_near(call(data, MirroredOps().matmul, a, b), wide(a) @ wide(b), dtype, scale)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_matmul_of_many_tiles(dtype):
    a, b = noise(2, 1, 140, 70, dtype=dtype), noise(2, 130, 70, dtype=dtype).mT
    assert_close(ops.matmul(a, b), a.double() @ b.double(), 8 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("name", ["float16", "float32", "complex128"])
def test_sums_of_many_runs(name):
    dtype = getattr(torch, name)
    a, x = noise(3, 9000, dtype=dtype), noise(9000, dtype=dtype)
    exact = a.to(torch.complex128) @ x.to(torch.complex128)
    for matrix in (a, a.T.contiguous().T):
        executor = ops.mv.plan(matrix, x)
        assert executor.workspace_size
        assert_close(executor.run(), exact, TOLERANCES[name])


def test_axes_that_do_not_merge():
    grad = (9 * noise(5, 7, 6, 40, 70)).int()[:, ::2, :, :37, ::2]
    assert torch.equal(ops.bias_add_grad(grad, "NCHW"), grad.sum((0, 2, 3, 4)).int())
    assert torch.equal(ops.bias_add_grad(grad), grad.sum((0, 1, 2, 3)).int())


@pytest.mark.parametrize(
    ("p", "r1", "r2", "c"),
    [(2, 35, 70, 35), (3, 2, 3, 300), (1, 9, 1100, 2), (math.inf, 9, 40, 35)],
)
def test_torch_cdist(p, r1, r2, c):
    points = [noise(2, r1, c).requires_grad_(), noise(r2, c).requires_grad_()]
    exact = [x.detach().double().requires_grad_() for x in points]
    results = opweld.torch.cdist(*points, p), torch.cdist(*exact, p, compute_mode=EXACT)
    grad = noise(2, r1, r2)
    assert_close(*results)
    for result in results:
        result.backward(grad.to(result.dtype))
    for ours, theirs in zip(points, exact, strict=True):
        assert_close(ours.grad, theirs.grad)


def test_lazy_conjugates_and_negations():
    a, x = noise(7, 7, dtype=torch.complex64), noise(7, dtype=torch.complex64)
    minus = a.conj().imag
    for left, right in ((a.mH, x), (a, x.conj()), (minus, x.real)):
        assert_close(ops.mv(left, right), left @ right)
    assert_close(ops.mv(a, x, out=torch.empty_like(x).conj()), a @ x)
    assert_close(ops.matmul(minus, a.real), minus @ a.real)
    out = torch.empty_like(a).conj().imag
    assert_close(ops.cdist(minus, a.real, 1, out=out), torch.cdist(minus, a.real, 1))


@pytest.mark.parametrize("axis", [0, 1])
def test_indices_past_32_bits(axis):
    """The stride fits 32 bits, and its multiples do not. Few of the pages are ever touched."""
    memory = torch.empty(2**31 + 99, dtype=torch.float16, device=DEVICE)
    near = noise(3, 3, dtype=torch.float16)
    far, out = (memory.as_strided((3, 3), (2**30, 1), at).transpose(0, axis) for at in (0, 16))
    far.copy_(near)
    for each in (
        lambda x: ops.mv(x, x[:, 0]),
        ops.bias_add_grad,
        lambda x: ops.matmul(x, x, out=out).clone(),
        lambda x: ops.matmul(x[..., None, None], x[..., None, None]),
        lambda x: ops.cdist(x, x),
        lambda x: ops.cdist_backward(x, x, x, 2, x),
    ):
        assert_close(each(far), each(near), 1e-3)
    assert_close(out, near.float() @ near.float(), 1e-3)


def test_only_matmul_in_float32_takes_up_the_offer_of_less_precision():
    a, fast = noise(64, 64), "allow_fp32_down_precision"
    assert ops.matmul.plan(a, a, math=fast).math == fast
    assert_close(ops.matmul(a, a, math=fast), a.double() @ a.double(), 5e-3)
    others = [
        ops.matmul.plan(a, a),
        ops.matmul.plan(a.double(), a.double(), math=fast),
        ops.mv.plan(a, a[0], math=fast),
    ]
    assert {executor.math for executor in others} == {"keep_dtype"}


def test_rebinding_to_another_alignment():
    memory, x = noise(16 * 32 + 1), noise(32)
    executor = ops.mv.plan(memory[:-1].view(16, 32), x)
    first = executor.run()
    executor.rebind(memory[1:].view(16, 32), out=torch.empty_like(first))
    assert_close(executor.run(), memory[1:].view(16, 32) @ x)
    assert_close(first, memory[:-1].view(16, 32) @ x)


def long_sum(out):
    return ops.bias_add_grad.plan(noise(9000, 3), out=out)


BAD_CALLS = {
    "operands": (
        lambda out: ops.mv(noise(3, 4), np.ones(4, "f4"), out=out),
        INVALID,
        r"mv: devices differ: a is on cuda:\w+, x is on cpu",
    ),
    "out": (lambda out: ops.bias_add_grad(noise(4, 3), out=np.ones(3, "f4")), INVALID, "out is on"),
    "rebinding": (
        lambda out: long_sum(out).rebind(np.ones((9000, 3), "f4")),
        INVALID,
        "grad is on cpu, but the plan is for cuda",
    ),
    "operator": (lambda out: ops.neg(noise(3), out=out), Status.NO_KERNEL, "no kernel for cuda"),
    "dtype": (
        lambda out: ops.matmul(noise(3, 3).int(), noise(3, 3).int()),
        Status.NO_KERNEL,
        "no kernel takes int32",
    ),
    "overlap": (lambda out: ops.mv(noise(3, 3), out, out=out), INVALID, "overlaps x"),
    "host workspace": (
        lambda out: long_sum(out).run(bytearray(9999)),
        INVALID,
        "workspace must be a PyTorch tensor on cuda",
    ),
    "small workspace": (
        lambda out: long_sum(out).run(noise(1)),
        Status.WORKSPACE_TOO_SMALL,
        r"has 4 bytes, but the plan needs \d+",
    ),
    "misaligned workspace": (lambda out: long_sum(out).run(noise(999)[1:]), INVALID, "aligned"),
    "strided workspace": (lambda out: long_sum(out).run(noise(999)[::2]), INVALID, "contiguous"),
    "workspace overlap": (
        lambda out: ops.bias_add_grad.plan(x := noise(9000, 3), out=out).run(x),
        INVALID,
        "workspace overlaps",
    ),
    "stream": (lambda out: long_sum(out).run(None, Stream()), INVALID, "torch.cuda.Stream"),
}


@pytest.mark.parametrize("name", BAD_CALLS)
def test_a_bad_call_names_its_cause_and_writes_nothing(name):
    bad, status, message = BAD_CALLS[name]
    out = torch.full((3,), 7.0, device=DEVICE)
    with pytest.raises(Error, match=message) as raised:
        bad(out)
    assert (raised.value.status, out.tolist()) == (status, [7, 7, 7])


def test_the_benchmark_checks_and_reports_each_case(monkeypatch, capsys):
    from benchmarks import gpu

    monkeypatch.setattr(gpu, "seconds", lambda call: call().numel() and 1)
    with torch.device(DEVICE):
        gpu.measure(gpu.PARTS, 64)
    assert capsys.readouterr().out.count("1.00x") == 44


@needs_a_gpu
def test_a_run_is_queued_on_its_stream_and_allocates_nothing():
    grad, stream = torch.zeros(90_000, 3, device=DEVICE), torch.cuda.Stream()
    executor = ops.bias_add_grad.plan(grad)
    workspace = new_workspace(executor)
    grad.fill_(0)  # loads PyTorch's kernel, which may synchronise
    torch.cuda.synchronize()
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**9)
        grad.fill_(1)
    executor.run(workspace, stream)
    assert not stream.query()
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
    stream.synchronize()
    assert executor.out.tolist() == [90_000] * 3


@needs_a_gpu
def test_a_captured_graph_replays_to_the_same_bits():
    x, graph = noise(3000, 40), torch.cuda.CUDAGraph()
    dist = ops.cdist.plan(x, x)
    executors = [
        dist,
        ops.cdist_backward.plan(dist.out, x, x, 2, dist.out),
        ops.bias_add_grad.plan(dist.out),
        ops.mv.plan(dist.out.T, x[:, 0]),
        ops.matmul.plan(dist.out, x),
    ]
    workspaces = list(map(new_workspace, executors))
    with torch.cuda.graph(graph):
        for executor, workspace in zip(executors, workspaces, strict=True):
            executor.run(workspace)
    for _ in range(3):
        x.normal_()
        graph.replay()
        for executor in executors:
            assert torch.equal(executor.out.clone(), executor.run())


@needs_a_gpu
def test_more_elements_than_32_bits_count():
    grad = torch.zeros(2**31 + 5, 1, dtype=torch.float16, device=DEVICE)
    grad[-7:] = 1
    assert ops.bias_add_grad(grad).item() == 7


@needs_a_gpu
def test_cdist_follows_autocast():
    x = noise(5, 4, dtype=torch.float16)
    with torch.autocast("cuda"):
        assert opweld.torch.cdist(x, x).dtype is torch.float32


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_the_current_one():
    a = noise(9, 9).to("cuda:1")
    assert_close(ops.matmul(a, a), a @ a)
    assert torch.cuda.current_device() == 0
    with pytest.raises(Error, match="a is on cuda:1, b is on cuda:0"):
        ops.matmul(a, noise(9, 9))
