"""An activation joins a product's epilogue, though a reshape stands between them."""

import pytest

from opweld import opset
from tests.support.harness import Compiled


@pytest.mark.parametrize("is_shared", [False, True])
def test_an_activation_after_a_reshape(is_shared):
    def function(a, b):
        y = opset.reshape(a @ b, shape=(a.shape[0] * 2, 9))
        return opset.maximum(opset.tanh(y), 0.25), *[y] * is_shared

    compiled = Compiled(function, "f32[n,5]", "f32[5,18]")
    for n in (0, 7):
        compiled.check(n=n)
    assert any("matmul + tanh + max" in name for name in compiled.kernels) != is_shared
