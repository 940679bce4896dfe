"""Hypothesis strategies for tensors that lie in memory in every way, between guard bytes."""

import math

import numpy as np
import torch
from hypothesis import strategies as st

from opweld.dtypes import DType
from tests.support.harness import guarded, random_array

SIZES = st.sampled_from([0, 1, 2, 3, 5, 8, 15, 16, 17, 33, 67])
SMALL = st.sampled_from([0, 1, 1, 2, 2, 3, 3])


@st.composite
def laid_out(draw, shape, dtype, *, writable=False):
    """Random values, with the axes in any order, and some strided, reversed or broadcast."""
    rank, dtype = len(shape), DType.named(dtype)
    choices = [1, 1, 1, 2, -1, -3] + [0] * (not writable)
    plain = draw(st.integers(0, 3)) == 0
    steps = [1 if plain else draw(st.sampled_from(choices)) for _ in shape]
    order = range(rank) if plain else draw(st.permutations(range(rank)))
    stored = [shape[axis] * abs(steps[axis]) or min(shape[axis], 1) for axis in order]
    if math.prod(stored) > 1 << 21:
        steps, stored = [1] * rank, [shape[axis] for axis in order]
    memory, _ = guarded(stored, dtype.numpy)
    memory[...] = random_array(dtype, stored, np.random.default_rng(draw(st.integers(0, 99))))
    view = memory.transpose(np.argsort(order))[(*(slice(None, None, s or 1) for s in steps), ...)]
    return view if writable else np.broadcast_to(view, shape)


@st.composite
def broadcasting(draw, batch):
    """A shape that broadcasts to `batch`."""
    kept = batch[draw(st.integers(0, len(batch))) :]
    return tuple(draw(st.sampled_from([size, size, 1])) for size in kept)


def wide(array):
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def as_torch(array):
    return torch.from_numpy(wide(np.array(array)))


def call(data, operator, *arguments, **options):
    """The result, which must be the same when it is written to an `out` of any layout."""
    result = operator(*arguments, **options)
    out = data.draw(laid_out(result.shape, result.dtype.name, writable=True))
    executor = operator.plan(*arguments, out=out, **options)
    workspace, margin = guarded([executor.workspace_size], np.uint8)
    assert executor.run(workspace) is out
    assert (margin == 0xFF).all()
    return result, out
