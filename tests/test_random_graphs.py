"""Random graphs give the same values from the reference, with passes off, and with passes on."""

import os

import numpy as np
import pytest

from opweld.opset.interpreter import interpret
from tests.harness import Compiled
from tests.random_graphs import TYPES, random_network, random_sizes

FIRST, _, STOP = os.environ.get("OPWELD_SEEDS", "0:200").partition(":")


@pytest.mark.parametrize("seed", range(int(FIRST), int(STOP)))
def test_random_graph(seed):
    for optimise in (True, False):
        compiled = Compiled(random_network(seed), *TYPES, optimise=optimise)
        for trial in (2 * seed, 2 * seed + 1):
            arrays = compiled.inputs(trial, **random_sizes(trial))
            feeds = {f"x{i}": array for i, array in enumerate(arrays)}
            expected = interpret(compiled.reference, feeds).values()
            for ours, theirs in zip(compiled(*arrays), expected, strict=True):
                np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=2e-5, strict=True)
