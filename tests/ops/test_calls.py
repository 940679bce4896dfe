"""Bad calls of operators, executors, and their signatures."""

import copy
import inspect
import pickle

import numpy as np
import pytest
import torch

from opweld import Error, Status, Stream, ops
from opweld.ops.catalogue import CATALOGUE
from tests.support.harness import load_text

A, X = np.arange(12, dtype="f4").reshape(3, 4), np.ones(4, "f4")
MISSING, INVALID = Status.MISSING_ARGUMENT, Status.INVALID_ARGUMENT


def read_only(out):
    view = out.view()
    view.flags.writeable = False
    return view


def misaligned():
    return np.frombuffer(bytearray(17), "f4", 4, 1)


BAD_CALLS = {
    "None": (lambda out: ops.mv(None, X, out=out), MISSING, "mv: a is missing"),
    "left out": (lambda out: ops.mv(A, out=out), MISSING, "x is missing"),
    "a list": (lambda out: ops.mv(A, [1] * 4, out=out), INVALID, "x must be a tensor, not a list"),
    "mixed": (
        lambda out: ops.mv(A, X.astype("f8"), out=out),
        INVALID,
        "a is float32, x is float64",
    ),
    "length": (
        lambda out: ops.mv(A, X[:3], out=out),
        INVALID,
        "4 columns, the vector has length 3",
    ),
    "rank": (lambda out: ops.mv(A, A, out=out), INVALID, "ranks 2 and 1, not 2 and 2"),
    "math": (lambda out: ops.mv(A, X, out=out, math="fast"), INVALID, "math is 'fast', not \"keep"),
    "math number": (lambda out: ops.mv(A, X, out=out, math=2), INVALID, "math is 2"),
    "keyword": (lambda out: ops.mv(A, X, out=out, p=2), INVALID, "no argument p"),
    "twice": (lambda out: ops.mv(A, X, out=out, a=A), INVALID, "a is given twice"),
    "dtype": (
        lambda out: ops.mv(A.astype("i1"), X.astype("i1"), out=out),
        Status.NO_KERNEL,
        r"(?s)no kernel takes int8.*a: dtype is int8, not float16.*not complex128",
    ),
    "strings": (lambda out: ops.mv(A.astype("U3"), X, out=out), Status.NO_KERNEL, "a: the element"),
    "device": (lambda out: ops.mv(torch.empty(3, 4, device="meta"), X), Status.NO_KERNEL, "meta"),
    "sparse": (lambda out: ops.mv(torch.eye(4).to_sparse(), X), INVALID, "cannot be read in place"),
    "swapped": (lambda out: ops.mv(A, X.astype(">f4"), out=out), INVALID, "byte order"),
    "misaligned": (lambda out: ops.mv(A, misaligned(), out=out), INVALID, "x is not aligned"),
    "masked": (lambda out: ops.mv(np.ma.masked_less(A, 2), X, out=out), INVALID, "masked"),
    "out's shape": (lambda out: ops.mv(A, X, out=out[:2]), INVALID, r"\[2\], but .* float32\[3\]"),
    "out's dtype": (lambda out: ops.mv(A, X, out=out.view("i4")), INVALID, "out is int32"),
    "read-only": (lambda out: ops.mv(A, X, out=read_only(out)), INVALID, r"\[3\]\) is read-only"),
    "repeating": (
        lambda out: ops.mv(A, X, out=torch.from_numpy(out)[:1].expand(3)),
        INVALID,
        "repeats elements",
    ),
    "overlap": (lambda out: ops.mv(A[:, :3], out, out=out), INVALID, "overlaps x"),
    "shifted": (lambda out: ops.neg(out[:2], out=out[1:]), INVALID, "overlaps x"),
    "autograd": (
        lambda out: ops.mv(A, X, out=torch.from_numpy(out).requires_grad_()),
        INVALID,
        "requires a gradient",
    ),
    "workspace": (
        lambda out: ops.mv.plan(A, X, out=out).run(bytearray(5)),
        Status.WORKSPACE_TOO_SMALL,
        r"has 5 bytes, but the plan needs \d+",
    ),
    "queued workspace": (
        lambda out: ops.mv.plan(A, X, out=out).run(bytearray(5), Stream()),
        Status.WORKSPACE_TOO_SMALL,
        "has 5 bytes",
    ),
    "workspace overlap": (lambda out: ops.mv.plan(A, X, out=out).run(out), INVALID, "overlaps"),
    "stream": (lambda out: ops.mv.plan(A, X, out=out).run(None, 0), INVALID, "not a int"),
    "columns": (lambda out: ops.cdist(A, A.T), INVALID, "x1 has 4 columns, but x2 has 3"),
    "negative p": (lambda out: ops.cdist(A, A, -1), INVALID, "0 or more, not -1.0"),
    "NaN p": (lambda out: ops.cdist(A, A, np.nan), INVALID, "not nan"),
    "no p": (lambda out: ops.cdist_backward(A, A, A, dist=A), MISSING, "p is missing"),
    "grad": (lambda out: ops.cdist_backward(A, A, A, 2, A[:, :3]), INVALID, "grad has size 4"),
    "format": (lambda out: ops.bias_add_grad(A, "HWCN", out=out), INVALID, "'HWCN'"),
    "channels": (lambda out: ops.bias_add_grad(X), INVALID, "rank 1 has no channels"),
    "axis": (lambda out: ops.softmax(A, axes=2), INVALID, "axis 2 is out of range"),
    "enlarging": (lambda out: ops.rms_norm(X, A), INVALID, "enlarges"),
    "fraction": (lambda out: ops.add(X.astype("i4"), 0.5), INVALID, "b is 0.5, which int32"),
    "overflow": (lambda out: ops.div(X.astype("f2"), 1e5), INVALID, "which float16 cannot hold"),
    "scalar out": (lambda out: ops.neg(X[0], out=out[0]), INVALID, "not a float32"),
    "math array": (lambda out: ops.mv(A, X, math=np.array([0, 1])), INVALID, "math is array"),
    "only numbers": (lambda out: ops.add(1, 2), INVALID, "a or b must be a tensor"),
}


@pytest.mark.parametrize("name", BAD_CALLS)
def test_a_bad_call_names_its_cause_and_writes_nothing(name):
    bad, status, message = BAD_CALLS[name]
    out = np.full(3, 7, "f4")
    ops.mv(A, X, out=out.copy())  # so that a remembered plan could let it through
    with pytest.raises(Error, match=message) as raised:
        bad(out)
    assert (raised.value.status, out.tolist()) == (status, [7, 7, 7])


@pytest.mark.parametrize("mode", [0, 1, "keep_dtype", "allow_fp32_down_precision"])
def test_math_modes(mode):
    executor = ops.mv.plan(A, X, math=mode)
    assert (executor.math, executor.run().tolist()) == ("keep_dtype", [6, 22, 38])


def test_planning_writes_nothing_and_each_run_reads_anew():
    x, out = X.copy(), np.zeros(3, "f4")
    executor = ops.mv.plan(A, x, out=out)
    assert not out.any()
    x *= 2
    assert executor.run().tolist() == [12, 44, 76]


def test_outs_that_only_seem_to_overlap():
    both = A.copy()
    assert ops.mv(both[:, 1:], X[1:], out=both[:, 0]).tolist() == [6, 18, 30]
    assert ops.add(both, 1, out=both)[0].tolist() == [7, 2, 3, 4]


def test_rebinding(compiles):
    executor, out = ops.mv.plan(A, X), torch.zeros(3)
    first, before = executor.run(), len(compiles)
    executor.rebind(x=torch.full((4,), 2.0), out=out)
    assert executor.run() is out
    executor.rebind(-A)
    assert (first.tolist(), executor.run().tolist()) == ([6, 22, 38], [-12, -44, -76])
    for wrong in ({"a": A[:2]}, {"a": np.asfortranarray(A)}, {"x": X.astype("f8")}, {"p": 1}):
        with pytest.raises(Error, match=r"but the plan is for|can be rebound"):
            executor.rebind(**wrong)
    assert (executor.run().tolist(), len(compiles)) == ([-12, -44, -76], before)


@pytest.mark.parametrize(
    "change", [lambda x: x.resize_(100_000), torch.Tensor.t_, lambda x: setattr(x, "data", x + 1)]
)
def test_a_torch_tensor_that_has_changed_is_noticed(change):
    x, model = torch.ones(4, 4), load_text("(float[4,4] x) => (float[4,4] y) { y = Neg(x) }")
    executors = [ops.neg.plan(x), ops.neg.plan(x + 1, out=x), model.plan({"x": x})]
    change(x)
    for executor in executors:
        with pytest.raises(Error, match="has moved"):
            executor.run()


def test_a_torch_workspace_may_grow():
    executor, workspace = ops.mv.plan(A, X), torch.empty(1, dtype=torch.uint8)
    with pytest.raises(Error, match="has 1 bytes"):
        executor.run(workspace)
    workspace.resize_(executor.workspace_size)
    assert executor.run(workspace).tolist() == [6, 22, 38]


@pytest.mark.parametrize("out", [None, torch.ones(3)])
def test_autograd_notices_a_write(out):
    executor = ops.neg.plan(torch.ones(3), out=out)
    loss = (torch.ones(3, requires_grad=True) * executor.run()).sum()
    executor.run()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_operators_can_be_copied_and_pickled():
    assert copy.deepcopy(ops.mv) is pickle.loads(pickle.dumps(ops.mv)) is ops.mv


def test_signatures():
    assert str(inspect.signature(ops.mv)) == "(a, x, *, out=None, math='keep_dtype')"
    assert str(inspect.signature(ops.cdist_backward)) == "(grad, x1, x2, p, dist, *, out=None)"
    assert set(ops.__all__) == {"Executor", "use_pack", *CATALOGUE}
    assert ops.cdist(x2=A, x1=A[:1], p=1).tolist() == [[0, 16, 32]]
