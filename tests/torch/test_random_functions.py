"""Random functions with views, changes and symbolic sizes do under torch.compile as in eager."""

import os
import re
import warnings

import pytest
import torch
from torch.testing import assert_close

from opweld.torch import native, partition
from tests.support.random_functions import memory, random_case

FIRST, _, STOP = os.environ.get("OPWELD_SEEDS", "0:30").partition(":")


def sharing(tensors):
    """A number for each element, the same for those that lie at the same address."""
    numbers, found = {}, []
    for x in tensors:
        places = torch.arange(x.untyped_storage().nbytes() // x.itemsize)
        places = places.as_strided(x.shape, x.stride(), x.storage_offset()).flatten().tolist()
        found.append([numbers.setdefault((memory(x), place), len(numbers)) for place in places])
    return found


def outcome(function, call, used):
    leaves, buffers, inputs = call.tensors()
    results = function(*inputs)
    losses = [
        (y * (torch.arange(y.numel()) % 5).view(y.shape)).sum()
        for y in (results[i] for i in used)
        if y.requires_grad
    ]
    if losses:
        sum(losses).backward()
    return {
        "results": results,
        "buffers": buffers,
        "gradients": [leaf.grad for leaf in leaves],
        "strides": [
            [s for s, n in zip(y.stride(), y.shape, strict=True) if n > 1] for y in results
        ],
        "learns": [y.requires_grad for y in results],
        "sharing": [torch.tensor(each) for each in sharing([*buffers, *results])],
    }


def inputs_overlap(call):
    elements = [set(each) for each in sharing(call.tensors()[2])]
    return sum(map(len, elements)) > len(set().union(*elements))


@pytest.mark.parametrize("seed", range(int(FIRST), int(STOP)))
def test_random_function(seed, monkeypatch):
    case, runs, run = random_case(seed), [], native.run_with_lent_workspace
    print(case.source, f"dynamic={case.dynamic}", f"used={case.used}", *case.calls, sep="\n")
    monkeypatch.setattr(native, "run_with_lent_workspace", lambda *a: runs.append(run(*a)))
    torch._dynamo.reset()
    ours = torch.compile(case.function(), backend="opweld", dynamic=case.dynamic)
    # Windows that are changed run in eager. After a graph break, so may views that then overlap.
    reasons = "as_strided|unfold|expand|storage_offset|out="
    reasons += "|detach" if case.calls[0].learns else ""
    may_be_eager, eager = re.search(reasons, f"{case.source}{case.calls}"), set()
    for call in case.calls:
        runs.clear()
        partition._warned.clear()
        with warnings.catch_warnings(record=True, action="always") as caught:
            found = outcome(ours, call, case.used)
        assert_close(found, outcome(case.function(), call, case.used), rtol=0, atol=0)
        named = (re.match(r"opweld runs (.*) in eager", str(w.message)) for w in caught)
        eager &= {"a graph"}  # said once, when it is compiled
        eager |= {name[1] for name in named if name}
        assert not eager or may_be_eager or inputs_overlap(call)
        if not eager:
            assert runs
