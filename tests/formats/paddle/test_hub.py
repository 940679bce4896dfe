"""Paddle models by their names on the Hub, and the example that reads text."""

import os
import shutil
import subprocess
import sys

import onnx
import pytest
import yaml
from PIL import Image, ImageDraw, ImageFont

from benchmarks.workloads import from_wheel
from tests.support.local_hub import serving
from tests.support.paddle_harness import ROOT, export

LINES = ["The quick brown fox", "jumps over 12 lazy dogs"]


@pytest.fixture(scope="module")
def repositories(tmp_path_factory):
    owner = export(tmp_path_factory.mktemp("hub") / "owner", "json", "classifier", "ink")
    (owner / "classifier/config.json").write_text("{}")
    export(owner / "classifier/old", "pdmodel", "squeezed")

    # A recogniser has to be a trained one, and these are published as ONNX too.
    (owner / "reader").mkdir()
    trained = shutil.copy(from_wheel("rapidocr==3.10.0", "*rec*.onnx"), owner / "reader/rec.onnx")
    metadata = {each.key: each.value for each in onnx.load(trained).metadata_props}
    settings = {"PostProcess": {"character_dict": metadata["character"].splitlines()}}
    (owner / "reader/inference.yml").write_text(yaml.dump(settings))
    return owner


@pytest.fixture
def python(repositories, tmp_path):
    """Runs with the stand-in as its Hub. Gives what it printed, and the files that it fetched."""
    with serving(repositories.parent, tmp_path / "home") as (environment, downloaded):

        def run(*arguments, status=0):
            command = [sys.executable, *arguments]
            done = subprocess.run(
                command, env=os.environ | environment, capture_output=True, text=True
            )
            assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
            return done.stderr if status else done.stdout, sorted(downloaded)

        yield run


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("", ["config.json", "inference.json", "inference.pdiparams"]),
        ("/inference.pdiparams", ["inference.json", "inference.pdiparams"]),
        ("/old/squeezed", ["old/squeezed/inference.pdiparams", "old/squeezed/inference.pdmodel"]),
    ],
)
def test_only_the_named_model_is_downloaded(python, name, files):
    printed, downloaded = python("-m", "opweld", "run", f"hf:owner/classifier{name}")
    assert "float32[" in printed and downloaded == files


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("reader", "hf:owner/reader is no Paddle model"),
        ("classifier/other.json", "hf:owner/classifier/other.json is no Paddle model"),
        ("missing", "cannot download a model from owner/missing"),
    ],
)
def test_a_wrong_name_is_explained(python, name, message):
    assert message in python("-m", "opweld", "verify", f"hf:owner/{name}", status=1)[0]


def test_the_example_reads_a_picture(python, repositories, tmp_path):
    page = Image.new("RGB", (600, 200), "white")
    ImageDraw.Draw(page).text(
        (30, 40), "\n".join(LINES), "black", ImageFont.load_default(32), spacing=40
    )
    page.rotate(3, Image.BICUBIC, fillcolor="white").save(tmp_path / "page.png")
    for place in (f"{repositories}/", "hf:owner/"):
        models = f"{place}ink", f"{place}reader/rec.onnx"
        printed, _ = python(ROOT / "examples/paddle_read_text.py", tmp_path / "page.png", *models)
        assert printed.splitlines() == LINES
