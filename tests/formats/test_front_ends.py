"""The registry of formats, and the table of translations that front ends share."""

import pkgutil
import subprocess
import sys
from collections.abc import Sequence
from typing import Literal

import numpy as np
import pytest

import opweld
from opweld.formats.onnx.table import TRANSLATIONS, translates
from opweld.formats.registry import FORMATS
from opweld.ir import Value
from opweld.ir.attributes import fits
from tests.support.harness import onnx_model


def read(node, **options):
    model = onnx_model(f"(float[2] x) => (float[2] y) {{ y = {node} }}")
    return opweld.read(model.SerializeToString(), **options)


@pytest.mark.parametrize("row", FORMATS, ids=lambda row: row.suffixes[0])
def test_the_names_in_a_row_of_the_registry_resolve(row):
    if row.needs:
        pytest.importorskip(row.needs)
    assert callable(pkgutil.resolve_name(row.reader))
    assert not row.external_files or callable(pkgutil.resolve_name(row.external_files))


def test_the_registry_imports_no_ir():
    code = "import sys, opweld.formats.registry; assert 'opweld.ir' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_built_in_translation_is_checked_wherever_its_function_lives(monkeypatch):
    monkeypatch.setitem(TRANSLATIONS, "Scaled", None)  # so that it is taken out again

    @translates("Scaled")
    def scaled(x: Value, *, by: "float") -> Value:
        return x * by

    assert read("Scaled<by=2>(x)").outputs[0].shape == (2,)
    with pytest.raises(opweld.Error, match="Scaled: its by cannot be of type str"):
        read('Scaled<by="two">(x)')


def test_a_users_translation_is_not_held_to_its_annotations():
    def scaled(x: "Tensor", *, by: tuple[int, ...]):  # noqa: F821
        return x * by[0]

    model = opweld.load(read("Scaled<by=[1.5]>(x)", operators={"Scaled": scaled}))
    assert model.run({"x": np.float32([2, 4])})["y"].tolist() == [3, 6]


def test_an_unknown_attribute_that_a_translation_passes_on_is_named():
    with pytest.raises(opweld.Error, match="the attribute spread is not supported"):
        read("RandomUniformLike<spread=1.0>(x)")


@pytest.mark.parametrize(
    ("annotation", "good", "bad"),
    [
        (float, 1, "1"),
        (int, -(1 << 63), 1 << 63),
        (int | None, None, 1.0),
        (Sequence[float], [1, 0.5], "1"),
        (list[int], [], [0.5]),
        (tuple[int, ...], [1], 1),
        (Literal["max", "avg"], "avg", "sum"),
    ],
)
def test_what_fits_an_annotation(annotation, good, bad):
    assert fits(good, annotation) and not fits(bad, annotation)


@pytest.mark.parametrize(
    ("node", "words"),
    [
        ("MaxPool(x)", "missing a required .*kernel_shape"),
        ('Conv<group="two">(x, x)', "its group cannot be of type str"),
        ("Conv<w=1>(x, x)", "do not fit the operator"),
        ('RandomNormalLike<seed="one">(x)', "its seed cannot be of type str"),
    ],
)
def test_attributes_that_a_translation_passes_on_are_checked(node, words):
    with pytest.raises(opweld.Error, match=words):
        read(node)
