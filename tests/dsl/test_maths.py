"""The error of the float32 exp, log, erf and tanh. `--exhaustive -s` tries every input."""

import numpy as np
import pytest
import torch

from opweld import opset
from tests.support.harness import Compiled

MOST_ULPS = {"exp": 1, "log": 1, "erf": 7, "tanh": 6}
_CHUNK = 1 << 22


@pytest.mark.parametrize("name", MOST_ULPS)
def test_error_in_units_of_the_last_place(name, exhaustive):
    compiled, worst = Compiled(getattr(opset, name), "f32[n]"), 0.0
    step = 1 if exhaustive else 1021
    for start in range(0, 1 << 32, _CHUNK * step):
        stop = min(start + _CHUNK * step, 1 << 32)
        x = np.arange(start, stop, step, np.int64).astype(np.uint32).view(np.float32)
        (ours,) = compiled(x)
        with np.errstate(all="ignore"):
            exact = getattr(torch, name)(torch.from_numpy(x).double()).numpy()
            rounded = exact.astype(np.float32)
            finite = np.isfinite(rounded)
            ulps = np.abs(ours - exact)[finite] / np.spacing(np.abs(rounded[finite]))
        np.testing.assert_array_equal(ours[~finite], rounded[~finite])
        worst = max(ulps.max(initial=0), worst)
        assert worst <= MOST_ULPS[name]
    print(f"{name}: at most {worst:.2f} ulp")


def test_limits_are_exact():
    compiled = Compiled(lambda x: (opset.exp(x), opset.erf(x), opset.tanh(x)), "f32[n]")
    exp, erf, tanh = compiled(np.float32([-np.inf, -200, 0, 200, np.inf]))
    assert exp.tolist() == [0, 0, 1, np.inf, np.inf]
    assert erf.tolist() == tanh.tolist() == [-1, -1, 0, 1, 1]
