"""What ONNX Runtime's quantisers and optimisers write. `--exhaustive` tries every combination."""

import itertools
from collections import Counter

import numpy as np
import onnx
import pytest

import opweld
from opweld.formats.onnx.writing.verbatim import QUANTISED
from tests.support.onnx_runtime_tools import LEVELS, MODELS, TOOLS, session

OPTIMISATIONS = {
    "none": LEVELS.ORT_DISABLE_ALL,
    "basic": LEVELS.ORT_ENABLE_BASIC,
    "extended": LEVELS.ORT_ENABLE_EXTENDED,
}
# Each with operators that it is there for.
QUICK = {
    ("cnn", "float", "extended"): {"FusedConv", "FusedGemm"},
    ("cnn", "operators-channels", "none"): {"QGemm", "QLinearWhere", "QLinearSoftmax"},
    ("cnn", "pairs-16-bits", "basic"): {"QuantizeLinear", "DequantizeLinear"},
    ("encoder", "transformer", "extended"): {"SkipLayerNormalization", "BiasGelu"},
    ("encoder", "dynamic-channels", "extended"): {"QEmbedLayerNormalization", "QAttention"},
    ("decoder", "dynamic-channels", "extended"): {"MatMulIntegerToFloat", "FusedMatMul"},
    ("decoder", "pairs-unsigned", "extended"): {"QLinearSoftmax", "QLinearMul"},
    ("decoder", "4-bits-by-rows", "none"): {"MatMulNBits", "GatherBlockQuantized"},
    ("decoder", "nf4", "none"): {"MatMulBnb4"},
    ("lstm", "dynamic", "extended"): {"DynamicQuantizeLSTM"},
}


def pytest_generate_tests(metafunc):
    everything = itertools.product(MODELS, TOOLS, OPTIMISATIONS)
    cases = everything if metafunc.config.getoption("--exhaustive") else QUICK
    if "level" in metafunc.fixturenames:
        metafunc.parametrize(("kind", "tool", "level"), list(cases))


def distance(y, reference):
    return np.linalg.norm(y - reference) / np.linalg.norm(reference)


@pytest.mark.filterwarnings("ignore")
def test_a_rewritten_model_agrees_with_onnx_runtime(kind, tool, level, tmp_path):
    source, rewritten, final = (tmp_path / f"{name}.onnx" for name in "abc")
    model, make_feeds = MODELS[kind]()
    onnx.save(model, source)
    TOOLS[tool](source, rewritten, make_feeds)
    session(rewritten, OPTIMISATIONS[level], saved=final)
    operators = {node.op_type for node in onnx.load(final).graph.node if node.domain}
    assert operators >= QUICK.get((kind, tool, level), set())

    feeds = make_feeds(np.random.default_rng(9))
    (truth,), (theirs,) = (session(path).run(None, feeds) for path in (source, final))
    ours = opweld.load(final).run(feeds)["y"]
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    # A tie may round either way, and later layers carry that step on. Pooling makes many ties.
    share = 0.3 if tool.startswith(("dynamic", "pairs", "operators")) else 0
    # In the other two, ONNX Runtime rounds activations to bytes where opweld keeps floats.
    if share and operators & {"QLinearAveragePool", "DynamicQuantizeLSTM", "MatMulNBits"}:
        share = 1
    if tool == "4-bits-pairs" and level == "extended":
        share = 0.3  # which becomes a MatMulNBits that may round so
    assert distance(ours, theirs) <= 1e-5 + share * distance(theirs, truth)


def quantised_by(tool, kind, folder):
    model, make_feeds = MODELS[kind]()
    onnx.save(model, folder / "float.onnx")
    TOOLS[tool](folder / "float.onnx", folder / "theirs.onnx", make_feeds)
    return folder / "theirs.onnx", make_feeds(np.random.default_rng(9))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "tool"),
    [
        *(("cnn", tool) for tool in ("pairs-channels", "operators")),
        *(("decoder", tool) for tool in ("dynamic-channels", "4-bits", "4-bits-pairs", "nf4")),
        ("lstm", "dynamic"),
    ],
)
def test_onnx_runtime_has_the_same_quantised_kernels_after_optimize(kind, tool, tmp_path):
    def kernels_and_result(path):
        (y,) = session(path, LEVELS.ORT_ENABLE_EXTENDED, tmp_path / "run.onnx").run(None, feeds)
        operators = (node.op_type for node in onnx.load(tmp_path / "run.onnx").graph.node)
        return Counter(x for x in operators if QUANTISED.search(x) and x != "DequantizeLinear"), y

    source, feeds = quantised_by(tool, kind, tmp_path)
    opweld.optimize(source, ours := tmp_path / "ours.onnx")
    (before, expected), (after, y) = map(kernels_and_result, (source, ours))
    assert before and after >= before
    assert distance(y, expected) < 1e-5
    assert ours.stat().st_size < 1.1 * source.stat().st_size


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "tool"),
    [
        *(("cnn", tool) for tool in ("pairs-channels", "operators-unsigned")),
        *(("decoder", tool) for tool in ("dynamic-channels", "4-bits", "4-bits-pairs", "nf4")),
    ],
)
def test_a_quantised_module_is_written_in_integers(kind, tool, tmp_path):
    source, feeds = quantised_by(tool, kind, tmp_path)
    opweld.optimize(opweld.read(source), ours := tmp_path / "ours.onnx")
    onnx.checker.check_model(ours, full_check=True)
    truth, theirs, y = (
        session(path).run(None, feeds)[0] for path in (tmp_path / "float.onnx", source, ours)
    )
    assert distance(y, truth) < 1.3 * distance(theirs, truth)
    assert ours.stat().st_size < (tmp_path / "float.onnx").stat().st_size / 2
