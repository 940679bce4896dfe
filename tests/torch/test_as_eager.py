"""Where PyTorch's decompositions, or plain arithmetic, differ from eager's kernels."""

from functools import partial

import pytest
import torch
from torch import nan, tensor
from torch.nn import functional as F
from torch.testing import assert_close

import opweld


@pytest.fixture(autouse=True)
def fresh():
    torch._dynamo.reset()
    torch.manual_seed(0)


def compiled(function, dynamic=None):
    options = {"fallback": False}
    return torch.compile(
        lambda *inputs: function(*inputs),
        backend="opweld",
        fullgraph=True,
        dynamic=dynamic,
        options=options,
    )


def agree(function, *inputs, dynamic=None, **tolerances):
    ours = compiled(function, dynamic)(*inputs)
    assert_close(ours, function(*inputs), equal_nan=True, **tolerances)


def in_a_branch(x):
    def checked(x):
        torch._assert_async(x.sum() > 1, "too small")
        return x + 1

    return torch.cond(x.sum() > 0, checked, lambda x: x - 1, (x,))


def counted(n):
    count = n.item()
    torch._check(count > 1)
    return torch.ones(3) * count


X, ROWS = torch.rand(3, 4), torch.rand(2, 4)
LEARNT = torch.rand(3, 4, requires_grad=True)
REFUSALS = {  # a function, an argument that it takes, and those that it refuses
    "index_add": (lambda i: LEARNT.index_add(0, i, ROWS), [0, 2], [0, -1], [0, 3]),
    "index_add_": (lambda i: X.clone().index_add_(0, i, ROWS), [0, 2], [0, -1]),
    "index_copy": (lambda i: X.index_copy(0, i, ROWS), [0, 2], [0, -1], [0, 3]),
    "index_select": (lambda i: X.index_select(0, i), [0, 2], [0, -1]),
    "gather": (lambda i: X.gather(0, i), [[0, 2]], [[0, -1]]),
    "scatter": (lambda i: X.scatter(0, i, ROWS), [[0, 2]], [[0, -1]]),
    "embedding": (lambda i: F.embedding(i, X), [0, 2], [0, -1]),
    "nll_loss": (lambda i: F.nll_loss(ROWS, i), [-100, 3], [0, -1], [0, 4]),
    "one_hot": (lambda i: F.one_hot(i, 3), [0, 2], [0, -1], [0, 3]),
    "targets": (lambda p: F.binary_cross_entropy(LEARNT[0, :2], p), [0.0, 1], [0, 1.5], [0, nan]),
    "probabilities": (lambda p: F.binary_cross_entropy(p, X[0, :2]), [0.0, 1], [0, -0.1]),
    "max_unpool": (
        lambda i: F.max_unpool1d(ROWS[:, :1], i, 2),
        [[0], [1]],
        [[2], [0]],
        [[0], [-1]],
    ),
    "labels": (lambda i: F.multilabel_margin_loss(X[0, :3], i), [0, -1, 2], [0, -1, 9]),
    "offsets": (lambda i: F.embedding_bag(tensor([0, 1, 2]), X, i), [0, 2], [1, 2]),
    "sorter": (lambda i: torch.searchsorted(X[0, :2] * 0, X[1], sorter=i), [0, 1], [-1, 0]),
    "bernoulli": (torch.bernoulli, [0.0, 1], [0, 1.5], [0, nan]),
    "normal": (lambda std: torch.normal(X[0, :2], std), [0.0, 0], [1.0, -1]),
    "quantile": (lambda q: X.nanquantile(q), [0.3], [-0.01], [nan]),
    "floor_divide": (lambda n: 7 // n, [2, -2], [2, 0]),
    "remainder": (lambda n: 7 % n, [2, -2], [2, 0]),
    "assertion": (lambda x: (torch._assert_async(x), LEARNT * x)[1], [2.0], [0.0]),
    "assertion in a branch": (in_a_branch, [-0.5], [0.5]),
    "assertion in an unused branch": (lambda x: (in_a_branch(x), x * 2)[1], [-0.5], [0.5]),
    "check": (counted, 2, 1),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_what_eager_refuses_raises(name):
    function, good, *bad = REFUSALS[name]
    ours = compiled(function)
    assert_close(ours(tensor(good)), function(tensor(good)))
    for each in bad:
        with pytest.raises((RuntimeError, IndexError)):
            function(tensor(each))
        with pytest.raises((RuntimeError, opweld.Error)):
            ours(tensor(each))


@pytest.mark.filterwarnings("ignore:opweld runs")
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.half().masked_fill(x > 0, -1e9), "overflow"),
        (lambda x: x.byte().clamp(max=300), "overflow"),
        (lambda x: x.long() ** -1, "negative integer powers"),
        (lambda x: x.index_add(0, tensor([0, 1]), x[:2, :1]), "shape"),
    ],
)
def test_arguments_that_eager_refuses(function, message):
    for each in (function, torch.compile(function, backend="opweld")):
        with pytest.raises(RuntimeError, match=message):
            each(X)


@pytest.mark.parametrize("size", [3, 8])
def test_a_factor_of_zero_ignores_nan(size):
    def products(c, a, **factors):
        return (
            torch.addmm(c, a, a, **factors),
            torch.addmv(c[0], a, a[0], **factors),
            torch.addbmm(c, a[None], a[None], **factors),
            torch.baddbmm(c[None], a[None], a[None], **factors),
            torch.addr(c, a[0], a[0], **factors),
        )

    def function(x, unknown):
        return products(x, unknown, alpha=0, beta=2), products(unknown, x, alpha=2, beta=0)

    agree(function, torch.rand(size, size), torch.full((size, size), nan), dynamic=size == 3)


def test_deviations_of_huge_and_tiny_values():
    def function(x):
        return x.std(1), *torch.std_mean(x, 1, correction=0), x.var(1)

    agree(function, torch.rand(3, 80) * tensor([[1e20], [3e19], [1e-25]]), rtol=1e-5, atol=1e-44)


def test_only_a_mean_keeps_its_terms_wide():
    def function(x):
        return [
            f(x, 1, dtype=d) for f in (torch.mean, torch.sum) for d in (torch.half, torch.bfloat16)
        ]

    agree(function, tensor([[1e5, -1e5], [257, -256]]), rtol=0, atol=0)


@pytest.mark.parametrize("source", [torch.float16, torch.float32, torch.float64])
def test_floats_wrap_into_narrow_integers(source):
    x = tensor([-0.9, -1, -2.2, -200.7, 127.9, 128, 256, 300.5, 40000, -40000], dtype=source)
    dtypes = (torch.uint8, torch.int8, torch.int16, torch.uint16)
    ours = compiled(lambda x: [*map(x.to, dtypes), torch.zeros(10, dtype=torch.uint8).copy_(x)])
    assert_close(ours(x), [x.long().to(dtype) for dtype in (*dtypes, torch.uint8)])


@pytest.mark.parametrize(
    ("mode", "shape", "scales"),
    [
        ("nearest", (1, 2, 3), 1.3),
        ("nearest", (1, 2, 3, 3), (1.3, 2.3)),
        ("nearest", (1, 2, 3, 90), (1.3, 1.5)),
        ("nearest-exact", (1, 2, 3, 4), (1.3, 1.5)),
        ("linear", (1, 2, 3), 1.3),
        ("bilinear", (1, 2, 3, 4), (1.3, 1.5)),
        ("trilinear", (1, 2, 3, 4, 2), (1.3, 0.6, 2.3)),
        ("bicubic", (1, 2, 3, 3), 1.3),
    ],
)
def test_a_scale_that_changes_no_size(mode, shape, scales):
    function = partial(F.interpolate, scale_factor=scales, mode=mode)
    x = torch.randn(shape)
    x[0, 0, 1] = nan if "linear" in mode else 0
    x.requires_grad_()
    ours, theirs = compiled(function)(x), function(x)
    seed = torch.randn_like(theirs)
    assert_close(ours, theirs, equal_nan=True)
    assert_close(*(torch.autograd.grad(y, x, seed) for y in (ours, theirs)))


def test_resampling_keeps_an_infinity_in_its_place():
    def function(x, grid):
        return (
            F.interpolate(x, scale_factor=2, mode="bilinear"),
            F.grid_sample(x, grid, align_corners=False),
        )

    x = torch.rand(1, 2, 3, 4)
    x[0, 0, 0, 0] = -torch.inf
    agree(function, x, torch.rand(1, 6, 6, 2) * 3 - 1.5)
