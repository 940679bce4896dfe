"""ONNX's own node tests and test runner. `python -m tools.onnx_nodes` runs every case."""

import random
import unittest
from collections import defaultdict

import numpy as np
import onnx
import onnx.backend.test
import pytest

from opweld import onnx_backend
from opweld.errors import Unsupported
from tools.onnx_nodes import cases, outcome, subject

REFUSED = ("String", "Regex", "ImageDecoder", "ai.onnx.ml", "ai.onnx.preview.training")


def sample():
    """Two cases of each operator."""
    by_operator = defaultdict(list)
    for name in sorted(cases()):
        by_operator[subject(name)].append(name)
    choose = random.Random(0).sample
    return [name for names in by_operator.values() for name in choose(names, min(2, len(names)))]


@pytest.mark.parametrize("name", sample())
def test_case(name):
    kind, why = outcome(name)
    is_refusable = subject(name).startswith(REFUSED) or "string" in name.lower()
    assert kind in (["refused"] if is_refusable else ["passed", "near"]), why


def test_the_standard_runner_drives_the_backend():
    runner = onnx.backend.test.BackendTest(onnx_backend, __name__)
    runner.include("^test_(sequence_model|expand_shape_model|single_relu|shrink_cpu|sign_model)")
    runner.test_suite.run(result := unittest.TestResult())
    assert (result.errors, result.failures) == ([], [])
    assert result.testsRun - len(result.skipped) == 15


def test_one_node_runs_by_itself():
    node = onnx.helper.make_node("Sub", ["a", "b"], ["c"])
    outputs = onnx_backend.run_node(node, [np.float32([3, 5]), np.float32(1)])
    assert outputs[0].tolist() == outputs["c"].tolist() == [2, 4]
    assert not onnx_backend.is_compatible(cases()["test_string_concat"].model)
    with pytest.raises(Unsupported, match="not on CUDA"):
        onnx_backend.prepare(cases()["test_relu"].model, "CUDA")
