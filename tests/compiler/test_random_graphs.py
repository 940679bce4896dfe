"""With passes on or off, each element of a random graph's results is within its own bounds."""

import os
import random

import numpy as np
import pytest

from tests.support.bounds import bounds_of
from tests.support.harness import Compiled, module_of, random_inputs
from tests.support.random_graphs import TYPES, awkward, random_network, random_sizes

FIRST, _, STOP = os.environ.get("OPWELD_SEEDS", "0:200").partition(":")
HINTS = (1, 3, 700, 100_000)  # wrong ones may cost time, and nothing else


@pytest.mark.parametrize("seed", range(int(FIRST), int(STOP)))
def test_random_graph(seed):
    hints = {name: random.Random(f"{seed}{name}").choice(HINTS) for name in "nm" if seed % 2}
    network = random_network(seed)
    programs = [Compiled(network, *TYPES, optimise=each, hints=hints) for each in (True, False)]
    for trial in range(5 * seed, 5 * seed + 5):
        arrays = inputs(programs[0].reference, trial)
        expected = bounds_of(programs[0].reference, arrays)
        for compiled in programs:
            for ours, bounds in zip(compiled(*arrays), expected, strict=True):
                bounds.assert_holds(ours)


def inputs(module, trial):
    return [awkward(x, trial) for x in random_inputs(module, trial, **random_sizes(trial))]


def test_the_bounds_are_tight():
    shares = []
    for seed in range(100):
        module = module_of(random_network(seed), *TYPES)
        for value, low, high in bounds_of(module, inputs(module, seed)):
            shares.append(np.mean(~(high - low > 1e-3 * abs(value) + 1e-30)))
    assert np.mean(shares) > 0.9
