"""The size algebra agrees with integer arithmetic, in Python and in generated code."""

import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from opweld import opset
from opweld.dtypes import f32
from opweld.ir import TensorType, build_module
from opweld.ir.sizes import (
    Symbol,
    at_most,
    bounds,
    broadcast,
    estimate,
    floor_div,
    greatest,
    least,
    substitute,
)
from tests.support.harness import Compiled

n, m = Symbol("n"), Symbol("m")
OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (lambda a, b: floor_div(a, greatest(b, 1)), lambda a, b: a // max(b, 1)),
    (least, min),
    (greatest, max),
]
trees = st.recursive(
    st.sampled_from([n, m]) | st.integers(-4, 9),
    lambda inner: st.tuples(st.sampled_from(OPERATIONS), inner, inner),
    max_leaves=8,
)
values = st.fixed_dictionaries({n: st.integers(0, 20), m: st.integers(0, 20)})


def evaluate(tree, symbols=None):
    """As a size, or given the symbols' values, with plain integers."""
    if isinstance(tree, tuple):
        functions, *operands = tree
        return functions[bool(symbols)](*(evaluate(x, symbols) for x in operands))
    return (symbols or {}).get(tree, tree)


@settings(max_examples=2000)
@given(trees, trees, values)
def test_simplifying_keeps_values_bounds_and_order(a, b, symbols):
    x, y = evaluate(a, symbols), evaluate(b, symbols)
    assert substitute(evaluate(a), symbols) == x
    low, high = bounds(evaluate(a))
    assert low <= x <= high
    assert x <= y or not at_most(evaluate(a), evaluate(b))


@settings(max_examples=15)
@given(st.lists(trees, min_size=10, max_size=10), values)
def test_generated_code_agrees(forest, symbols):
    compiled = Compiled(lambda _: opset.tensor_of([*map(evaluate, forest)]), "u8[n,m]")
    (result,) = compiled(*compiled.inputs(n=symbols[n], m=symbols[m]))
    assert result.tolist() == [evaluate(tree, symbols) for tree in forest]


def test_equal_sizes_have_one_form():
    assert (n + 1) * (m + 2) - 2 == m + n * m + 2 * n
    assert (n * m * 384) // (m * 12) == 32 * n
    assert (2 * n + 3) // 2 == n + 1
    assert least(n, n + 1) == greatest(n, 0) == broadcast(n, 1, least(n, 512)) == n
    assert n - n == 0


def test_sizes_that_may_differ_stay_apart():
    assert Symbol.fresh() != Symbol.fresh()
    assert Symbol("n+m") != n + m
    assert broadcast(n, m) not in (n, m)
    assert greatest(Symbol("k", signed=True), 0) != Symbol("k", signed=True)


def test_a_hint_does_not_reach_another_symbol_of_its_name():
    def shapes(x, one):
        for y in opset.exp(x), opset.broadcast_to(one, shape=(rows,)):
            assert estimate(y.shape[0]) == hint
        return x

    for hint in 1, 500, 7:
        rows = Symbol("rows", hint=hint)
        assert estimate(rows + 2) == hint + 2
        assert estimate(rows * 3) == hint * 3
        assert estimate(n + rows) == n.hint + hint
        assert estimate(n * rows) == n.hint * hint
        build_module({"x": TensorType(f32, (rows,)), "one": TensorType(f32, (1,))}, shapes)
