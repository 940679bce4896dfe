"""`opweld.match`, and the driver that applies rules."""

import itertools
import logging
from functools import reduce

import numpy as np
import pytest

import opweld
from opweld import match, need, rule
from opweld.dtypes import f32
from opweld.opset import branch, constant, exp, less, literal, loop, mean, softmax, sqrt, tanh
from opweld.passes.pipeline import RULES
from opweld.rewrite.driver import apply_rules, near_misses
from opweld.rewrite.log import Log
from tests.support.harness import module_of, onnx_model, operations

ROWS = "f32[n,4]"


def count(pattern, network, *types, **options):
    return len(match(pattern, module_of(network, *types or [ROWS]), **options))


def applied(rules, network, *types):
    module = module_of(network, *types or [ROWS])
    apply_rules(module, Log(), rules)
    module.verify()
    return module


def test_a_match_binds_names_and_changes_nothing():
    module = module_of(lambda x: softmax(exp(x) * 3, axes=(1,)), ROWS)
    text = str(module)
    (found,) = match(lambda x, *, k, axes: softmax(x * constant(value=k), axes=axes), module)
    assert (found["x"].producer.name, found["k"], found["axes"]) == ("exp", 3, (1,))
    assert [op.name for op in found.operations] == ["softmax", "mul"]
    assert list(found.results) == module.outputs and str(module) == text


def test_topo_demands_the_order_that_edge_ignores():
    def pattern(x):
        return exp(x) - tanh(x)

    def reordered(x):
        second = tanh(x)
        return exp(x) - second

    kinds = itertools.product((pattern, reordered), ("edge", "topo"))
    assert [count(pattern, network, kind=kind) for network, kind in kinds] == [1, 1, 1, 0]


def test_op_matches_single_operations():
    assert count(lambda x: exp(x), lambda x: exp(exp(x) + 1), kind="op") == 2
    with pytest.raises(opweld.Error, match="exactly one operation"):
        count(lambda x: exp(-x), exp, kind="op")
    with pytest.raises(opweld.Error, match="not 'fuzzy'"):
        count(lambda x: exp(x), exp, kind="fuzzy")


def choice(c, x):
    return branch(c, lambda: [exp(x), x], lambda: [x * 2, x])


def halving(c, x):
    return loop(c, [x], lambda y: [less(y, 1), y * 0.5])


def test_topo_matches_regions_with_their_bodies():
    def in_graph(pattern, network):
        return count(pattern, network, "bool[]", "f32[]", kind="topo")

    assert in_graph(choice, choice) == in_graph(halving, halving) == 1
    assert in_graph(halving, lambda c, x: branch(c, lambda: halving(c, x), lambda: [x])) == 1
    assert not in_graph(choice, lambda c, x: branch(c, lambda: [x * 2, x], lambda: [exp(x), x]))
    assert not in_graph(choice, lambda c, x: branch(c, lambda: [exp(-x), x], lambda: [x * 2, x]))
    assert not in_graph(halving, lambda c, x: loop(c, [x], lambda y: [less(y, 1), x * 0.5]))
    with pytest.raises(opweld.Error, match='needs the kind "topo"'):
        count(choice, choice, "bool[]", "f32[]")


def test_a_pattern_input_cannot_be_a_value_inside_a_matched_region():
    def pattern(c, x, y):
        return loop(c, [x], lambda _: [c, -y])

    def network(c, x):
        return loop(c, [x], lambda carried: [c, -carried])

    assert count(pattern, network, "bool[]", ROWS, kind="topo") == 0


def test_a_rule_replaces_a_whole_branch():
    @rule(lambda c, x, w: branch(c, lambda: [x * w], lambda: [x]), kind="topo")
    def to_select(c, x, w):
        return opweld.opset.where(c, x * w, x)

    module = applied(
        [to_select], lambda c, x: branch(c, lambda: [x * 3], lambda: [x]), "bool[]", ROWS
    )
    assert operations(module) == {"mul": 1, "where": 1}


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))))
def test_sums_match_in_any_order_and_bracketing(order):
    def terms(x):
        return [[exp(x), tanh(x), x, literal(2, f32)][i] for i in order]

    def paired(x):
        a, b, c, d = terms(x)
        return (a + b) + (c + d)

    for network in (lambda x: reduce(opweld.opset.add, terms(x)), paired):
        assert count(lambda x: exp(x) + (tanh(x) + x) + 2, network) == 1


def test_differences_do_not_commute_and_a_repeated_input_is_one_value():
    assert count(lambda x: exp(x) - x, lambda x: x - exp(x)) == 0
    assert count(lambda x: x * exp(x), lambda x, y: x * exp(y), ROWS, ROWS) == 0
    assert count(lambda x, y: x * exp(y), lambda x: x * exp(x)) == 1


def test_constants_and_attributes_are_compared_captured_or_left_open():
    def network(x):
        return mean(x + 1e-12, axes=(1,)) * literal([1, 2], f32)

    matching = [
        lambda x: x + 1e-12,
        lambda x: x + constant(),
        lambda x: x * np.float32([1, 2]),
        lambda x: mean(x),
        lambda x: mean(x, axes=[-1]),
    ]
    others = [lambda x: x + 0, lambda x: x * np.float32([1, 3]), lambda x: mean(x, axes=(0,))]
    assert [count(pattern, network) for pattern in matching + others] == [1] * 5 + [0] * 3

    def twice(x, *, axes):
        return mean(softmax(x, axes=axes), axes=axes)

    assert count(twice, lambda x: twice(x, axes=(1,))) == 1
    assert count(twice, lambda x: mean(softmax(x, axes=(0,)), axes=(1,))) == 0


def test_an_inner_value_used_outside_blocks_a_match_or_is_kept():
    def pattern(x):
        return sqrt(exp(x))

    def network(x):
        inner = exp(x)
        return sqrt(inner), inner

    assert (count(pattern, network), count(pattern, network, shared=True)) == (0, 1)
    blocked, kept = (
        rule(pattern, shared=shared)(lambda x: exp(x * 0.5)) for shared in (False, True)
    )
    assert operations(applied([blocked], network)) == {"exp": 1, "sqrt": 1}
    assert operations(applied([kept], network)) == {"exp": 2, "mul": 1}


def test_of_overlapping_matches_the_first_wins():
    module = module_of(lambda x: exp(exp(exp(exp(exp(x))))), ROWS)
    ops = list(module.walk())
    found = match(lambda x: exp(exp(x)), module)
    assert [[ops.index(op) for op in each.operations] for each in found] == [[1, 0], [3, 2]]


def test_a_pattern_may_have_several_results():
    @rule(lambda x: (exp(x), exp(-x)))
    def share(x):
        grown = exp(x)
        return grown, 1 / grown

    assert operations(applied([share], lambda x: exp(x) + exp(-x))) == {
        "exp": 1,
        "div": 1,
        "add": 1,
    }
    # The first result is needed before the second could be made.
    assert operations(applied([share], lambda x: tanh(exp(x)) + exp(-x)))["div"] == 0


def test_alternatives_are_replaced_and_their_weights_dropped():
    @rule(lambda x, w: x + w * 0, lambda x, w: x - w * 0)
    def drop(x, w):
        return x

    def network(x):
        return exp(x + literal([1, 2, 3, 4], f32) * 0) - literal([5, 6, 7, 8], f32) * 0

    assert [op.name for op in applied([drop], network).walk()] == ["exp", "yield"]


def test_a_rule_that_declines_or_changes_the_type_leaves_no_trace():
    @rule(lambda x: exp(x))
    def declines(x):
        need(tanh(x).rank == 7, "the rank is not 7")

    shrinks = rule(lambda x: exp(x))(lambda x: mean(x, axes=(0,)))
    assert str(applied([declines, shrinks], exp)) == str(module_of(exp, ROWS))


def test_faulty_rules_are_named():
    @rule(lambda x: exp(x))
    def there(x):
        return tanh(x)

    @rule(lambda x: tanh(x))
    def back(x):
        return exp(x)

    @rule(lambda x: exp(x))
    def ill_typed(x):
        return x @ literal([[1]], f32)

    with pytest.raises(opweld.Error, match="must take its pattern's parameters"):
        rule(lambda x: exp(x))(lambda y: y)
    with pytest.raises(opweld.Error, match="must return 1 values"):
        applied([rule(lambda x: exp(x))(lambda x: [0])], exp)
    with pytest.raises(opweld.Error, match=r"never finish.*back, there"):
        applied([there, back], exp)
    with pytest.raises(opweld.Error, match="the rule ill_typed failed: matmul: inner sizes differ"):
        applied([ill_typed], exp)


def nested_gelu(half=0.5, second="x"):
    graph = f"""(int64 trips, bool c, float[4] start, float[4] other) => (float[4] y) {{
        y = Loop<body = b (int64 i, bool on, float[4] x) => (bool on, float[4] next) {{
            next = If(c) <else_branch = e () => (float[4] same) {{ same = Identity(x) }},
                then_branch = t () => (float[4] g) {{
                    d = Div({second}, root)  e = Erf(d)  s = Add(e, one)
                    p = Mul(x, s)  g = Mul(p, half)
                }}>
        }}>(trips, , start)
    }}"""
    numbers = {"root": 2**0.5, "one": 1, "half": half}
    return onnx_model(graph, **{k: np.float32(v) for k, v in numbers.items()}).SerializeToString()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({}, None),
        ({"half": 0.51}, "a constant is 0.51, not 0.5"),
        ({"second": "other"}, "x would stand for two different values"),
    ],
)
def test_a_gelu_inside_an_if_inside_a_loop(change, reason, tmp_path, caplog):
    from opweld.cli.engines import difference, onnx_runtime

    with caplog.at_level(logging.DEBUG, "opweld.rewrite"):
        result = opweld.optimize(nested_gelu(**change), tmp_path / "m.onnx")
    assert (result.after["Gelu"], result.after["Erf"]) == ((0, 1) if change else (1, 0))
    assert caplog.messages == list(map(str, result.rewrites))
    assert [each.number for each in result.rewrites] == list(range(1, len(result.rewrites) + 1))
    misses = near_misses(opweld.read(tmp_path / "m.onnx"), RULES)
    assert [miss.reason for miss in misses if miss.rule == "find_gelu"] == [reason] * bool(change)
    feeds = {"trips": np.array(3), "c": np.array(True)}
    feeds |= {"start": np.float32([-1, 0, 1, 2]), "other": np.float32([3, 1, -1, 0])}
    expected = onnx_runtime(nested_gelu(**change), 1)(feeds)
    assert difference(onnx_runtime(tmp_path / "m.onnx", 1)(feeds), expected) < 1e-6
    assert difference([opweld.load(nested_gelu(**change)).run(feeds)["y"]], expected) < 1e-5
