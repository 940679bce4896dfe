"""ONNX's own node tests, for the operators that are translated: right, or refused by name."""

import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

import opweld
from opweld.errors import Unsupported
from opweld.formats.onnx.nodes import all_nodes
from opweld.formats.onnx.translation import TRANSLATIONS

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    CASES = {
        case.name: case
        for case in load_model_tests(kind="node")
        if all(n.op_type in TRANSLATIONS and not n.domain for n in all_nodes(case.model.graph.node))
    }


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def outcome(case, fix_integers):
    """With `fix_integers`, small int64 inputs (axes, shapes) are constants, as is usual."""
    ((inputs, expected),) = case.data_sets
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    model.opset_import[0].version = max(model.opset_import[0].version, 7)
    feeds = {info.name: as_array(x) for info, x in zip(model.graph.input, inputs, strict=True)}
    for name, x in list(feeds.items()) if fix_integers else ():
        if getattr(x, "dtype", None) == np.int64 and x.ndim < 2:
            model.graph.initializer.append(
                onnx.numpy_helper.from_array(np.asarray(feeds.pop(name)), name)
            )
    try:
        outputs = opweld.load(model.SerializeToString()).run(feeds)
    except Unsupported:
        return "refused"
    for ours, theirs in zip(outputs.values(), map(as_array, expected), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        halves = {"float16": 4e-3, "bfloat16": 2e-2}.get(ours.dtype.name, 0)
        ours, theirs = (x.astype(np.float64) if halves else x for x in (ours, theirs))
        np.testing.assert_allclose(
            ours, theirs, max(case.rtol, halves), max(case.atol, halves, 1e-6)
        )
    return "passed"


@pytest.mark.parametrize("op_type", sorted(TRANSLATIONS))
def test_operator(op_type):
    cases = [c for c in CASES.values() if [n.op_type for n in c.model.graph.node] == [op_type]]
    outcomes = {}
    for case in cases:
        try:
            outcomes[case.name] = {outcome(case, fix) for fix in (False, True)}
        except Exception as error:
            error.add_note(case.name)
            raise
    assert any("passed" in each for each in outcomes.values()), outcomes


def test_graphs_of_several_operators(exhaustive):
    """Mostly operators written out as their function bodies."""
    names = sorted(name for name, case in CASES.items() if len(case.model.graph.node) > 1)
    outcomes = []
    for name in names if exhaustive else names[::5]:
        try:
            outcomes.append(outcome(CASES[name], fix_integers=True))
        except Exception as error:
            error.add_note(name)
            raise
    assert outcomes.count("passed") > len(outcomes) / 2
