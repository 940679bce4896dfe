"""The sweep of `benchmarks/` must have a case for every operator that opweld translates."""

from onnx import defs

import opweld.formats.onnx.operators  # noqa: F401  (fills the table)
from benchmarks.sweep import CASES
from opweld.formats.onnx.table import TRANSLATIONS


def operators_in(nodes):
    for node in nodes:
        yield node.op_type
        for attribute in node.attribute:
            yield from operators_in(attribute.g.node)


def test_every_operator_has_a_case():
    timed = {name for case in CASES for name in operators_in(case.nodes)}
    assert set(filter(defs.has, TRANSLATIONS)) - timed == set()


def test_cases_have_different_names():
    assert len({case.name for case in CASES}) == len(CASES)
