"""What ONNX Runtime's quantisers and optimisers write. `--exhaustive` tries every combination."""

import itertools

import numpy as np
import onnx
import pytest

import opweld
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
