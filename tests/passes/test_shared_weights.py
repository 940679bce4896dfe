"""A weight that a model uses in several ways is kept once."""

import numpy as np
import pytest

from opweld import Error
from tests.support.harness import load_text

ROWS, DEPTH = 1001, 160
IDS = np.array([[0, ROWS - 1, -1], [63, 64, -ROWS]])


def kept(model):
    return sum(weight.nbytes for weight in model._program.image.weights)


@pytest.mark.parametrize(
    ("dtype", "table"), [("f4", "Identity(w)"), ("f2", "Identity(w)"), ("f2", "Cast<to=1>(w)")]
)
def test_a_tied_table(dtype, table):
    w = np.random.default_rng(0).integers(-2, 3, (ROWS, DEPTH)).astype(dtype)
    graph = f"""(int64[b,n] i) => (e, y) {{
        table = {table} e = Gather(table, i) t = Transpose(table) y = MatMul(e, t)
    }}"""
    model = load_text(graph, w=w)
    assert kept(model) < 1.1 * w.nbytes
    for ids in IDS, IDS[:, :0]:
        e, y = model.run({"i": ids}).values()
        assert np.array_equal(e, w[ids]) and np.array_equal(y, w[ids] @ w.T)
    with pytest.raises(Error, match="out of range"):
        model.run({"i": [[ROWS]]})


def test_branches_share_a_matrix():
    graph = f"""(float[n,{ROWS}] x, bool c) => (y) {{
        y = If(c) <
            then_branch = a () => (p) {{ p = MatMul(x, w) }},
            else_branch = b () => (q) {{ m = Abs(x) q = MatMul(m, w) }}>
    }}"""
    w, x = (np.random.default_rng(0).integers(-2, 3, (n, ROWS)).astype("f4") for n in (128, 3))
    model = load_text(graph, w=w.T)
    assert kept(model) < 1.2 * w.nbytes
    for c in True, False:
        assert np.array_equal(model.run({"x": x, "c": c})["y"], (x if c else abs(x)) @ w.T)
