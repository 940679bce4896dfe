"""Embeddings, bags of them and `grid_sample`, with their gradients."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from tests.torch.test_backend import agree, compiled, fresh, learnt  # noqa: F401

INDICES = torch.tensor([3, 1, 1, 6, 2, 2, 0, 3, 5])
OFFSETS = torch.tensor([0, 3, 3, 4, 6])  # one bag is empty, and one has only index 2


@pytest.mark.parametrize("dynamic", [False, True])
def test_embedding_bag(dynamic):
    def bags(table, factors, indices, offsets):
        closed = F.pad(offsets, (0, 1), value=indices.shape[0]).int()
        return (
            F.embedding_bag(indices, table, offsets, mode="sum"),
            F.embedding_bag(indices.int(), table, closed, mode="mean", include_last_offset=True),
            F.embedding_bag(indices, table, offsets, mode="max", padding_idx=2),
            F.embedding_bag(indices, table, offsets, mode="mean", padding_idx=2),
            F.embedding_bag(
                indices, table, offsets, mode="sum", per_sample_weights=factors, padding_idx=1
            ),
        )

    agree(bags, learnt(7, 17), learnt(9), INDICES, OFFSETS, ours=compiled(bags, dynamic))


def test_the_first_of_equal_maxima_gets_the_gradient():
    table = torch.randn(7, 17).round().requires_grad_()
    agree(lambda table: F.embedding_bag(INDICES, table, OFFSETS, mode="max"), table)


@pytest.mark.filterwarnings("ignore:opweld runs")
@pytest.mark.parametrize("option", ["sparse", "scale_grad_by_freq"])
def test_gradients_of_bags_that_eager_computes(option):
    bags = nn.EmbeddingBag(7, 5, padding_idx=2, **{option: True})
    results = [
        each(INDICES, OFFSETS).square().sum() for each in (compiled(bags, fallback=True), bags)
    ]
    assert_close(*(torch.autograd.grad(y, bags.weight)[0].to_dense() for y in results))


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_max_norm_changes_the_rows_that_are_read(kind):
    theirs = copy.deepcopy(ours := kind(8, 17, max_norm=13, norm_type=1))
    results = [each(INDICES.view(3, 3)) for each in (compiled(ours), theirs)]
    torch.autograd.backward([y.square().sum() for y in results])
    assert_close(*results)
    assert_close((ours.weight, ours.weight.grad), (theirs.weight, theirs.weight.grad))


@pytest.mark.parametrize(
    ("mode", "padding", "aligned", "space", "dynamic"),
    [
        ("bilinear", "zeros", False, (5, 7), True),
        ("bilinear", "border", True, (5, 9), False),
        ("bilinear", "reflection", False, (3, 1, 4), False),
        ("bicubic", "reflection", True, (5, 7), False),
        ("nearest", "zeros", False, (5, 7), False),
    ],
)
def test_grid_sample(mode, padding, aligned, space, dynamic):
    def sample(x, grid):
        return F.grid_sample(x, grid, mode, padding, aligned)

    grid = torch.randn(2, *(n + 1 for n in space), len(space)) * 1.5
    grid.view(-1)[:6] = torch.tensor([-1, 1, 0, 0.5, 1, -1])  # on the edges, and on pixels
    agree(sample, learnt(2, 17, *space), grid.requires_grad_(), ours=compiled(sample, dynamic))


def test_a_point_that_is_not_finite_gives_nan():
    grid = torch.tensor([[[[torch.nan, 0], [0, -torch.inf], [1e20, 0], [0.3, 0.1]]]])
    x = torch.randn(1, 2, 3, 3)
    agree(lambda x, grid: F.grid_sample(x, grid, align_corners=True), x, grid, equal_nan=True)
