"""The rarer forms of ONNX Runtime's operators: each gives its answer, or an error."""

import subprocess
import sys
from functools import cache
from pathlib import Path

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

import opweld
from opweld.backend.system import IS_ARM
from opweld.formats.onnx import microsoft
from opweld.formats.onnx.table import TRANSLATIONS
from tests.support.harness import assert_all_close
from tests.support.onnx_cases import Fixed, floats, integers, model_of, run
from tests.support.systems import needs_ruff

F16, F32, I8, I32, U8 = np.float16, np.float32, np.int8, np.int32, np.uint8


def unoptimised(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def case(operator, *inputs, outputs=1, **attributes):
    return model_of(f"com.microsoft.{operator}", inputs, outputs, 21, attributes)


def named(value):
    return value[0].graph.node[0].op_type if isinstance(value, tuple) else value


def codes(*shape):
    return integers(0, 256, *shape, dtype=U8)


def fixed(*arrays):
    return map(Fixed, arrays)


def test_a_translation_takes_only_what_its_schema_has():
    schemas = {f"{each.domain}.{each.name}": each for each in get_all_operator_schema()}
    for name in (name for name in TRANSLATIONS if name.startswith("com.microsoft.")):
        parameters = TRANSLATIONS[name].signature.parameters.values()
        inputs = [p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        attributes = {p.name for p in parameters if p.kind is p.KEYWORD_ONLY} - {"node"}
        assert len(inputs) <= len(schemas[name].inputs), name
        assert attributes <= set(schemas[name].attributes) or "TransposeMatMul" in name, name


@needs_ruff
def test_a_translation_reads_all_that_it_takes():
    """What it does not take is refused. So nothing is ignored, but by a `del` that says why."""
    command = [sys.executable, "-m", "ruff", "check", "--no-cache", "--select", "ARG"]
    folder = Path(microsoft.__file__).parent
    done = subprocess.run([*command, folder], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


ANGLES = floats(16, 8)
TABLES = (Fixed(np.cos(ANGLES)), Fixed(np.sin(ANGLES)))


def grouped(queries, fresh, past, ends, *later, dtype=F32, outputs=3, **attributes):
    batch = len(ends)
    new = floats(batch, queries, 64), *floats(2, batch, fresh, 32)
    tensors = map(dtype, (*new, *floats(2, batch, 2, past, 16)))
    inputs = *tensors, I32(ends) - 1, I32(max(ends)), *later
    attributes |= {"num_heads": 4, "kv_num_heads": 2}
    return case("GroupQueryAttention", *inputs, outputs=outputs, **attributes)


@cache
def loaded(serialised):
    return opweld.load(serialised)


def ours(model, feeds):
    return list(loaded(model.SerializeToString()).run(feeds).values())


@pytest.mark.parametrize(
    ("later", "options"),
    [
        ((), {"outputs": 1}),
        (TABLES, {"do_rotary": 1, "local_window_size": 2}),
        ((), {"softcap": 2.0, "smooth_softmax": 1, "local_window_size": 1}),
    ],
    ids=["no present", "rotary", "capped"],
)
@pytest.mark.parametrize(
    "sizes",
    [(1, 0, 6, [6, 3]), (3, 0, 3, [3, 2]), (3, 0, 8, [5]), (1, 0, 1, [1]), (4, 4, 0, [2, 4])],
    ids=str,
)
def test_layers_that_share_a_cache(later, options, sizes):
    form = grouped(*sizes, *later, **options)
    assert_all_close(ours(*form), unoptimised(*form), 5)


A, B = codes(4, 4), Fixed(integers(-64, 64, 4, 4, dtype=I8))  # square, so either axis would fit


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("shapes", "has_bias"),
    [([(4,), ()], True), ([(1, 4), (1,)], True), ([(4,), (4, 1)], False), ([(4,), (4,)], False)],
    ids=str,
)
def test_scales_come_in_either_order(order, shapes, has_bias):
    scales, bias = [floats(*shape) for shape in shapes[::order]], floats(4) * 999
    form = case("MatMulIntegerToFloat", A, B, *scales, U8(3), None, bias if has_bias else None)
    assert_all_close(ours(*form), unoptimised(*form), 5)


IDS, ROWS = integers(0, 9, 2, 5, dtype=I32), np.array([[8, -9], [-40, 40]])
WORDS, PLACES, KINDS, GAIN = fixed(floats(9, 8), floats(7, 8), floats(2, 8), floats(8))
X, PROJECTION = floats(2, 5, 6), tuple(fixed(floats(6, 24), floats(24)))
IMAGE, FILTERS = floats(1, 2, 4, 4), Fixed(floats(3, 2, 3, 3))
STEPS = (codes(2, 8, 8, 8), *fixed(F32(0.05), U8(99)))
RESULT = tuple(fixed(F32(0.0413), U8(70)))
POOL = {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1}
BITS = {"K": 40, "N": 6, "block_size": 16}
NIBBLES = Fixed(integers(-8, 8, 35, 35, dtype=ml_dtypes.int4))
Q, K, PAST = floats(2, 3, 8), floats(2, 3, 8), floats(2, 2, 2, 4)


def quantised_embedding(dtype, has_segments):
    tables = [codes(*shape).view(dtype) for shape in ((9, 8), (7, 8), (2, 8), (8,), (8,))]
    groups = tables, floats(5) / 9, codes(5).view(dtype)
    tables, scales, zeros = (
        [Fixed(x) if i != 2 or has_segments else None for i, x in enumerate(group)]
        for group in groups
    )
    inputs = IDS, IDS % 2 if has_segments else None, *tables, IDS % 3, *scales, *zeros
    return case("QEmbedLayerNormalization", *inputs, outputs=2, epsilon=0.1)


@pytest.mark.parametrize(
    "form",
    [
        quantised_embedding(U8, True),
        quantised_embedding(I8, False),
        case("EmbedLayerNormalization", IDS, None, WORDS, PLACES, KINDS, GAIN, GAIN, outputs=2),
        grouped(2, 2, 3, [5], *TABLES, softcap=-1.0, smooth_softmax=2, do_rotary=2),
        pytest.param(
            grouped(2, 2, 3, [5], None, None, None, np.full((1, 1, 2, 5), -65504, F16), dtype=F16),
            marks=pytest.mark.skipif(IS_ARM, reason="ONNX Runtime on Arm loses these scores"),
        ),
        case("Attention", X, *PROJECTION, I32([9, 3]), num_heads=2, unidirectional=2),
        case("SkipLayerNormalization", F16(Q + 1000), F16(K), F16(GAIN.array)),
        case("SkipSimplifiedLayerNormalization", *F16([Q * 0 + 6e4, K * 9e3]), F16(GAIN.array)),
        case("FusedMatMul", F16(Q * 300), F16(K * 300), alpha=1e-3, transB=1),
        case("DynamicQuantizeMatMul", floats(2, 3, 4), B, F32(0.1), None, Fixed(floats(1, 1, 4))),
        case("TransposeMatMul", Q, K, transA=1),
        case("FusedConv", IMAGE, FILTERS, activation="HardSwish"),
        case("QuantizeLinear", F16(floats(99, 9) * 99), F16(0.37), np.int16(0)),
        case("QLinearSoftmax", *STEPS, *fixed(F32(0.07), U8(0)), opset=13),
        case("QLinearAveragePool", *STEPS, *RESULT, **POOL, count_include_pad=1),
        case("QLinearAveragePool", *STEPS, *RESULT, **POOL, auto_pad="VALID", channels_last=1),
        case("QLinearWhere", floats(8, 8) > 0, *STEPS, codes(8), *RESULT, *fixed(F32(0.21), U8(9))),
        case("NhwcMaxPool", STEPS[0], **POOL),
        case(
            "QLinearConv",
            *STEPS,
            *fixed(codes(3, 8, 3, 3) // 2, F32(1e-3), U8(64)),
            *RESULT,
            channels_last=1,
        ),
        case(
            "MatMulNBits",
            floats(2, 40),
            *fixed(codes(6, 0, 8), floats(0)),
            None,
            None,
            Fixed(floats(6)),
            **BITS,
        ),
        case(
            "MatMulBnb4",
            floats(2, 9),
            *fixed(codes(32), floats(4)),
            K=9,
            N=7,
            block_size=16,
            quant_type=0,
        ),
        case(
            "GatherBlockQuantized",
            Fixed(codes(9, 24)),
            ROWS,
            *fixed(floats(9, 3), codes(9, 2)),
            block_size=16,
        ),
        case(
            "GatherBlockQuantized",
            NIBBLES,
            ROWS * 3,
            Fixed(floats(3, 35)),
            block_size=16,
            gather_axis=1,
            quantize_axis=0,
        ),
        case(
            "GatherBlockQuantized",
            Fixed(floats(9, 32), ml_dtypes.float8_e4m3fn),
            ROWS,
            Fixed(floats(1, 1)),
            block_size=0,
        ),
    ],
    ids=named,
)
def test_a_form_agrees(form):
    theirs = unoptimised(*form)
    assert_all_close(ours(*form), theirs, 1 if theirs[0].dtype == F16 else 5)


def test_reordered_blocks_keep_their_zero_points():
    """ONNX Runtime 1.32 drops packed zero points beside g_idx, so it is given them as floats."""
    zeros, order = integers(0, 16, 6, 4, dtype=U8), Fixed(integers(0, 3, 40, dtype=I32))
    inputs = floats(2, 40), *fixed(codes(6, 3, 8), floats(6, 3))
    packed = case("MatMulNBits", *inputs, Fixed(zeros[:, ::2] | zeros[:, 1::2] << 4), order, **BITS)
    plain = case("MatMulNBits", *inputs, Fixed(zeros[:, :3], F32), order, **BITS)
    assert_all_close(ours(*packed), unoptimised(*plain), 5)


def test_layers_that_onnx_runtime_has_only_for_gpus():
    w, bias = floats(8, 6), floats(6)
    for given, expected in [
        (("GemmFastGelu", Q, w, bias), unoptimised(*case("FastGelu", Q @ w, bias))[0]),
        (("BiasAdd", Q, GAIN, K), Q + GAIN.array + K),
        (
            ("BiasSplitGelu", Q, GAIN),
            (Q + GAIN.array)[..., :4] * unoptimised(*case("BiasGelu", Q, GAIN))[0][..., 4:],
        ),
        (
            ("NhwcConv", np.moveaxis(IMAGE, 1, 3), np.moveaxis(FILTERS.array, 1, 3)),
            np.moveaxis(unoptimised(*case("FusedConv", IMAGE, FILTERS))[0], 1, 3),
        ),
    ]:
        assert_all_close(ours(*case(*given)), [expected], 5)


@pytest.mark.parametrize("is_bidirectional", [0, 1])
def test_relative_positions_fall_in_the_buckets_of_t5(is_bidirectional):
    table, buckets = floats(2, 32), 16 if is_bidirectional else 32

    def bucket(ahead):  # in integers: the most steps by which the distance has grown
        distance, exact = abs(ahead) if is_bidirectional else max(-ahead, 0), buckets // 2
        grown = sum(distance**exact * exact**n >= 128**n * exact**exact for n in range(1, exact))
        return min(distance, exact) + grown + buckets * (is_bidirectional and ahead > 0)

    places = [[bucket(key - query) for key in range(140)] for query in range(140)]
    inputs = Fixed(table.reshape(32, 2)), np.array(140), np.array(140)
    options = {"max_distance": 128, "is_bidirectional": is_bidirectional}
    (y,) = run("com.microsoft.RelativePositionBias", *inputs, **options)
    np.testing.assert_array_equal(y, table[None, :, places])


def multi_head(*inputs, **options):
    return case("MultiHeadAttention", *inputs, num_heads=2, **options)


TURNS = floats(2, 5, 32), integers(0, 16, 2, 5), *TABLES
GEMM = A, F32(0.1), U8(3), B, F32(0.1), I8(0), None


@pytest.mark.parametrize(
    ("form", "message"),
    [
        (grouped(3, 2, 3, [5]), "key must have the shape"),
        (grouped(1, 0, 5, [6]), "index 6 is out of range"),
        (grouped(1, 1, 8, [5], outputs=1), "must be outputs if new keys follow a past"),
        (grouped(2, 2, 3, [5], None, None, None, floats(1, 1, 2, 4)), "attention_bias must have"),
        (grouped(1, 1, 3, [4], causal=0, local_window_size=2), "a local window must be causal"),
        (grouped(1, 1, 3, [4], new_epsilon=1.0), "the attribute new_epsilon is not supported"),
        (case("Attention", X, *fixed(floats(6, 25)), num_heads=2), "weights must split into"),
        (case("Attention", X, *PROJECTION, I32([-1, 3]), num_heads=2), "index -1 is out of range"),
        (case("Attention", X, *PROJECTION, num_heads=2, new=0), "the attribute new is not"),
        (multi_head(Q, K, K, None, None, None, PAST, outputs=3), "must be given together"),
        (multi_head(Q, K, K, None, None, None, PAST, PAST), "present_key must be an output"),
        (multi_head(Q, K, K, floats(30)), "bias must have the shape"),
        (multi_head(Q, K, K, None, I32([[0], [1]])), "key_padding_mask must have the shape"),
        (case("RotaryEmbedding", *TURNS, num_heads=2, rotary_embedding_dim=8), "half as wide"),
        (case("RotaryEmbedding", TURNS[0], TURNS[1][:, :1], *TABLES), "position_ids must have"),
        (case("SkipLayerNormalization", Q[:1], K, GAIN), "skip must have the shape"),
        (
            case("EmbedLayerNormalization", IDS, IDS % 2, WORDS, PLACES, None, GAIN, GAIN),
            "segment_ids needs segment_embedding",
        ),
        (case("FusedMatMul", floats(3, 3), floats(3), transA=1), "transA with a vector"),
        (case("FusedConv", IMAGE, FILTERS, kernel_shape=[2, 2]), "kernel_shape is"),
        (case("FusedConv", IMAGE, FILTERS, activation="Clip"), "takes 2 activation_params"),
        (
            case("MatMulIntegerToFloat", A, B, floats(4, 1), F32(1), None, None, floats(4)),
            "bias is only supported beside one scale for A",
        ),
        (case("QGemm", *GEMM, F32(0.1)), "y_scale and y_zero_point must be given together"),
        (case("QGemm", *GEMM, None, U8(3)), "y_scale and y_zero_point must be given together"),
        (case("QLinearSigmoid", STEPS[0], Fixed(floats(8)), None, *RESULT), "a scale or zero"),
        (
            case("MatMulNBits", floats(2, 40), *fixed(codes(6, 3, 8), floats(3, 6)), **BITS),
            r"scales must have the shape \[18\] or \[6, 3\], not \[3, 6\]",
        ),
    ],
    ids=named,
)
def test_a_form_is_refused(form, message):
    with pytest.raises(opweld.Error, match=message):
        ours(*form)
