"""The manual's examples run, and its lists are the real ones."""

import re

import pytest

from opweld.formats.onnx.table import TRANSLATIONS
from opweld.ir import parse
from tests.support import ROOT
from tests.support.harness import onnx_model
from tests.support.systems import needs_ruff
from tools import draw_chart, generate_operator_files

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_examples_run(page, tmp_path, monkeypatch, capsys):
    graph = "(float[n,8] x) => (float[n,8] y) { m = ReduceMean<axes=[1]>(x) y = Sub(x, m) }"
    (tmp_path / "model.onnx").write_bytes(onnx_model(graph).SerializeToString())
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks(page, "python")), {"__name__": "example"})
    assert capsys.readouterr().out


def test_the_text_form_example_parses():
    example = blocks(ROOT / "docs/text-form.md", "text")[0]
    assert parse(example.replace("@w0", ",".join("0" * 20))).output_names == ("y",)


def test_the_listed_operators_are_the_translated_ones():
    section = (ROOT / "docs/onnx.md").read_text("utf-8").split("## Operators")[1].split("## ")[0]
    cells = " ".join(re.findall(r"\| ([A-Z].*) \|", section))
    listed = sorted(f"com.microsoft.{name}" for name in re.findall(r"\w+", cells))
    assert listed == sorted(name for name in TRANSLATIONS if name.startswith("com.microsoft."))


@needs_ruff
def test_the_operators_stubs_and_table_are_the_generated_ones():
    for path, text in generate_operator_files.files().items():
        assert path.read_text("utf-8") == text, "run tools/generate_operator_files.py"


def test_ci_runs_the_readmes_test_command():
    assert blocks(PAGES[0], "sh")[1].strip() in (ROOT / ".ci/run").read_text("utf-8")


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_the_chart_shows_the_table():
    assert (ROOT / "docs/speed.svg").read_text("utf-8") == draw_chart.chart(), "run draw_chart.py"
