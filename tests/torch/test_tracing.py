"""Where PyTorch's tracing alone would differ from eager, the backend does not."""

import copy
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor

from opweld.torch import partition

in_eager = pytest.mark.filterwarnings("ignore:opweld runs")


@pytest.fixture(autouse=True)
def fresh(request):
    if not request.node.get_closest_marker("filterwarnings"):
        warnings.filterwarnings("error", "opweld runs")
    torch._dynamo.reset()
    torch.manual_seed(0)
    partition._warned.clear()


def compiled(function, **options):
    return torch.compile(function, backend="opweld", **options)


def agree(function, *cuts, **options):
    """Each cut makes one call's inputs from a buffer. Compares results and buffers."""
    ours = compiled(function, **options)
    for cut in cuts:
        a, b = torch.arange(200.0), torch.arange(200.0)
        assert_close((ours(*cut(a)), a), (function(*cut(b)), b), rtol=0, atol=0)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_views_of_a_changed_input_with_gaps(mode):
    def function(x):
        x[1:].mul_(2)
        return x[x.shape[0] // 2 :], x.t().chunk(2)[1], x.diagonal()

    cuts = [lambda b, n=n: [b[n : n + 3 * n * n].view(n, -1)[:, 1::3]] for n in (4, 6)]
    with mode():
        agree(function, *cuts, dynamic=True)


@in_eager
def test_a_view_in_another_dtype():
    def function(x):
        return x.add_(1).view(torch.int32)[x.shape[0] // 2 :]

    agree(function, lambda b: [b[2:26].view(4, 6)[:, 3:]], dynamic=True)


@in_eager
@pytest.mark.parametrize("other", [torch.neg, torch.t])
def test_the_gradient_through_a_view_of_an_expanded_input(other):
    x = torch.ones(3).expand(4, 3).requires_grad_()
    compiled(lambda x: (x[x.shape[0] // 2 :], other(x)), dynamic=True)(x)[0].sum().backward()
    assert x.grad[:, 0].tolist() == [0, 0, 1, 1]


PAIRS = {
    "apart": lambda b: (b[:8], b[50:58]),
    "shifted": lambda b: (b[:8], b[3:11]),
    "shifted back": lambda b: (b[9:17], b[2:10]),
    "two storages": lambda b: (b[:8], torch.from_numpy(b.numpy()[5:13])),
}


@in_eager
@pytest.mark.parametrize("first", ["apart", "shifted"])
def test_inputs_overlap_differently_from_call_to_call(first):
    agree(lambda x, y: (x.mul_(2) + y, y.add_(1) + x, y[1:]), PAIRS[first], *PAIRS.values())


def test_a_view_is_of_the_right_input_when_they_no_longer_share_memory():
    agree(lambda x, y: (x[1:], y[2:], x + y), PAIRS["shifted"], lambda b: (b[:8] * 2, b[:8]))


def test_interleaved_inputs_stay_compiled_until_they_share_an_element():
    def function(x, y):
        return x.add_(1) * y

    agree(function, lambda b: (b[0:40:2], b[1:41:2]), lambda b: (b[3:43:2], b[0:40:2]))
    with pytest.warns(UserWarning, match="overlaps itself or another"):
        agree(function, lambda b: (b[0:40:2], b[38:78:2]))


@in_eager
def test_inputs_of_two_dtypes_overlap():
    ours, data = compiled(lambda x, y: x.fill_(1) + y[:2]), np.zeros(2, np.int32)
    ours(torch.zeros(2, dtype=torch.int32), torch.zeros(8, dtype=torch.uint8))
    assert ours(torch.from_numpy(data), torch.from_numpy(data.view(np.uint8))).tolist() == [2, 1]


def transposed_in_place(x):
    y = x.view(3, 4).t() * 1
    y.cumsum_(0)
    return y.as_strided((5,), (2,)) + 0


def flattened_after_out(x):
    y = torch.empty(3, 4)
    torch.add(x.view(4, 3).t(), 1, out=y)
    return y.add_(1).flatten()


BY_ADDRESS = {
    "gaps": lambda x: x.add_(1).as_strided((6,), (1,)) * 2,
    "a view taken before": lambda x: (x.as_strided((4,), (3,), 1), x.neg_())[0] + 0,
    "a write beyond the view": lambda x: x[:2].as_strided((5,), (1,)).zero_() + x[:5],
    "foreach": lambda x: (torch._foreach_neg_([x]), torch.as_strided_copy(x, (4,), (1,)))[1],
    "running statistics": lambda x: (
        F.batch_norm(torch.ones(2, 12), x, torch.ones(12), training=True),
        x.as_strided((4,), (1,)) + 0,
    ),
    "unfold": lambda x: x.unfold(0, 2, 3).mul_(2).sum() + x,
    "expand": lambda x: x.expand(3, 12)[1].add_(1) + x,
    "other strides": transposed_in_place,
    "of a scatter": lambda x: x.slice_scatter(x[:2] * 2, 0, 0, 2).as_strided((5,), (1,)) + 0,
}


@in_eager
@pytest.mark.parametrize("name", BY_ADDRESS)
def test_memory_read_by_address_after_a_change(name):
    agree(BY_ADDRESS[name], lambda b: [b[:24:2]], lambda b: [b[5:29:2]])


def written_after_contiguous(x):
    x.masked_fill_(x > 6, 1)
    return x.contiguous().fill_(3)


def written_after_reshape(x):
    y = x.view(3, 4).t() * 1
    y.tril_().reshape(-1).add_(1)
    return y


@pytest.mark.parametrize(
    "function", [flattened_after_out, written_after_contiguous, written_after_reshape]
)
def test_a_changed_tensor_keeps_its_strides(function):
    agree(function, lambda b: [b[:24:2]])


def test_a_changed_input_that_learns_keeps_its_gaps():
    x = torch.arange(8.0, requires_grad=True).clone()
    compiled(written_after_contiguous)(x[1::2])
    assert x.tolist() == [0, 1, 2, 3, 4, 5, 6, 1]


@in_eager
def test_a_detached_input_that_is_written_passes_gradients_on():
    x, w = (torch.ones(3, requires_grad=True) for _ in range(2))
    compiled(lambda x, w: x.detach().add_(w * 2))(x * 1, w).sum().backward()
    assert (x.grad, w.grad.tolist()) == (None, [2, 2, 2])


def test_a_piece_of_a_changed_input_that_learns_is_a_view_of_it():
    leaf = torch.ones(8, requires_grad=True)
    x = leaf.clone()[::2]
    piece = compiled(lambda x: x.mul_(3).chunk(2)[1])(x)
    piece.sum().backward()
    assert (piece.data_ptr(), piece.stride()) == (x[2:].data_ptr(), (2,))
    assert leaf.grad.tolist() == [0, 0, 0, 0, 3, 0, 3, 0]


def test_without_fallback_such_a_graph_is_refused():
    with pytest.raises(Exception, match="as_strided reads memory that the graph changes"):
        compiled(BY_ADDRESS["gaps"], options={"fallback": False})(torch.ones(24)[::2])


def test_ordinary_changes_before_windows_stay_compiled():
    def function(x):
        y, mask = x * 3, torch.ones(12)
        y /= 2
        mask[3:] = 0
        return y.as_strided((4, 4), (2, 1)) + 0, mask.expand(2, 12).to(x.dtype) * y

    agree(function, lambda b: [b[:12]])


def test_strides_and_offsets_after_a_change():
    def function(x):
        x.cumsum_(0)
        return x * x.stride(0) + x[1:].stride(1) + x[2:].storage_offset()

    cuts = [lambda b, n=n: [b[n : n + 3 * n * n].view(n, -1)[:, ::3].t()] for n in (4, 6)]
    agree(function, *cuts, dynamic=True)


@in_eager
def test_as_strided_follows_the_offset():
    def function(x):
        copied = torch.as_strided_copy(x[1:], (3,), (2,))
        scattered = x.as_strided_scatter(-x[:2], (2,), (3,))
        return copied, scattered, x.as_strided((2,), (3,)), x.as_strided((2,), (1,), 5) * 2

    agree(function, lambda b: [b[:8].clone()], lambda b: [b[2:10]], lambda b: [b[3:11]])
    torch._dynamo.reset()
    agree(function, lambda b: [b[2:10]], lambda b: [b[3:11]])


@in_eager
def test_the_gradient_of_as_strided_follows_the_offset():
    ours = compiled(lambda x: x.as_strided((2,), (1,), 4) * 2)
    for start in (2, 3):
        whole = torch.ones(9, requires_grad=True)
        ours(whole[start : start + 5]).sum().backward()
        assert whole.grad.tolist() == [0, 0, 0, 0, 2, 2, 0, 0, 0]


class Heads(nn.Module):
    def __init__(self, between=lambda: None):
        super().__init__()
        self.trunk, self.first, self.second = (nn.Linear(4, 4) for _ in range(3))
        self.between = between

    def forward(self, x):
        hidden = self.trunk(x).relu()
        second = self.second(hidden)
        self.between()
        return self.first(
            hidden
        ), second.round() + second**0 + hidden.sqrt()  # whose slope at 0 is infinite


@pytest.mark.parametrize("broken", [False, True])
def test_an_unused_head_gets_no_gradient_and_spoils_none(broken):
    theirs = Heads(torch._dynamo.graph_break) if broken else Heads()
    ours = compiled(copy.deepcopy(theirs), dynamic=True)
    for rows, used in ((5, [0]), (6, [0, 1]), (7, [1]), (3, [0])):
        x = torch.randn(rows, 4)
        for net in (ours, theirs):
            net.zero_grad()
            results = net(x)
            sum(results[i].sum() for i in used).backward()
        gradients = ([p.grad for p in net.parameters()] for net in (ours, theirs))
        assert_close(*gradients, equal_nan=True, rtol=1e-4, atol=1e-4)
    assert ours.second.weight.grad is None


def test_an_unused_piece_of_a_split_has_a_gradient_of_zeros():
    ours = compiled(lambda x: [piece * 2 for piece in x.chunk(2)], dynamic=True)
    for n in (2, 3):
        x = torch.ones(2 * n, requires_grad=True)
        ours(x)[1].sum().backward()
        assert x.grad.tolist() == [0] * n + [2] * n


def test_an_unused_head_beside_a_changed_input():
    def function(state, a, b):
        state.mul_(a)
        return (state * b).detach(), b * 2

    a, b = (torch.full((3,), 2.0, requires_grad=True) for _ in range(2))
    compiled(function)(state := torch.ones(3, requires_grad=True).clone(), a, b)
    state.sum().backward()
    assert (a.grad.tolist(), b.grad) == ([1, 1, 1], None)


@in_eager
def test_an_unused_head_of_tensor_subclasses():
    a, b = (TwoTensor(torch.ones(2), torch.ones(2)).requires_grad_() for _ in range(2))
    compiled(lambda a, b: (a * 2, b * 3))(a, b)[0].sum().backward()
    assert (a.grad.a.tolist(), b.grad) == ([2, 2], None)


@in_eager
def test_an_unused_head_whose_backward_ignores_its_gradient():
    class Squares(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x * 2)
            return x.square().sum()

        @staticmethod
        def backward(ctx, _):
            return ctx.saved_tensors[0]

    a, b = (torch.ones(2, requires_grad=True) for _ in range(2))
    compiled(lambda a, b: (a * 2, Squares.apply(b)))(a, b)[0].sum().backward()
    assert (a.grad.tolist(), b.grad) == ([2, 2], None)


def test_an_unused_head_with_an_ordinary_custom_function_stays_compiled():
    class Reversed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 1

        @staticmethod
        def backward(ctx, gradient):
            return -gradient

    a, b = (torch.ones(2, requires_grad=True) for _ in range(2))
    compiled(lambda a, b: (Reversed.apply(a), Reversed.apply(b)))(a, b)[0].sum().backward()
    assert (a.grad.tolist(), b.grad) == ([-1, -1], None)


def test_autocast_stays_off_in_the_backward_pass():
    def function(x, w):
        with torch.autocast("cpu", enabled=False):
            return F.linear(x, w).square()

    inputs = [torch.randn(9, 33, requires_grad=True) for _ in range(2)]
    with torch.autocast("cpu"):
        losses = [each(*inputs).sum() for each in (compiled(function), function)]
    assert_close(*(torch.autograd.grad(loss, inputs) for loss in losses), rtol=1e-4, atol=1e-4)
    assert torch._functorch.config.backward_pass_autocast == "same_as_forward"


@in_eager
def test_autocast_stays_off_in_a_branch():
    def branch(x, w):
        with torch.autocast("cpu", enabled=False):
            return x @ w

    x, w = torch.randn(2, 8, 8)
    with torch.autocast("cpu"):
        y = compiled(lambda x, w: torch.cond(x.sum() > 0, branch, branch, (x, w)))(x + 0, w + 0)
    assert_close(y, x @ w)


def test_retain_graph_after_an_ordinary_backward():
    ours, x = compiled(lambda x: (x * 2).sin().sum()), torch.randn(7, requires_grad=True)
    ours(x).backward()
    loss = ours(x)
    loss.backward(retain_graph=True)
    loss.backward()
    assert_close(x.grad, 6 * (2 * x).cos())
    assert torch._functorch.config.donated_buffer


def test_a_change_through_data():
    def function(x):
        x.data.mul_(2)
        return x + 1, x.data[1:]

    agree(function, lambda b: [b[3:19:2]], lambda b: [b[4:24:2]])
