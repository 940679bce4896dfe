"""ONNX Runtime's own operators, and what its quantiser writes, against ONNX Runtime."""

from functools import partial

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import opweld
from benchmarks.workloads import distance
from opweld.cli.engines import onnx_runtime
from tests.support.harness import assert_all_close, onnx_model
from tests.support.onnx_cases import Fixed, agree, by_onnx_runtime, floats, integers, model_of, run

F32, I32, U8 = np.float32, np.int32, np.uint8
MASK = I32([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
TABLES = (Fixed(np.cos(angles := floats(16, 8))), Fixed(np.sin(angles)))


def microsoft(operator, *inputs, **options):
    return agree(f"com.microsoft.{operator}", *inputs, **options)


@pytest.mark.parametrize(
    ("operator", "inputs", "options"),
    [
        ("Gelu", [floats(3, 8)], {}),
        ("BiasGelu", [floats(3, 8), floats(8)], {}),
        ("FastGelu", [floats(3, 8), floats(8)], {}),
        ("QuickGelu", [floats(3, 8)], {}),
        ("FusedMatMul", [floats(2, 4, 3), floats(5, 4)], {"transA": 1, "transB": 1, "alpha": 0.5}),
        ("FusedMatMul", [floats(3, 2, 4), floats(2, 4, 5)], {"transBatchA": 1}),
        (
            "FusedGemm",
            [floats(3, 4), floats(4, 5), floats(5)],
            {"activation": "LeakyRelu", "activation_alpha": 0.2},
        ),
        (
            "FusedConv",
            [floats(1, 2, 4, 4), Fixed(floats(3, 2, 3, 3)), floats(3), floats(1, 3, 2, 2)],
            {"activation": "Relu"},
        ),
        (
            "FusedConv",
            [floats(1, 2, 4, 4), Fixed(floats(3, 2, 3, 3))],
            {"activation": "Clip", "activation_params": [0.0, 2.0]},
        ),
        (
            "FusedConv",
            [floats(1, 2, 4, 4), Fixed(floats(3, 2, 3, 3))],
            {"activation": "HardSigmoid", "activation_params": [0.1, 0.4]},
        ),
        (
            "SkipLayerNormalization",
            [floats(2, 3, 8), floats(3, 8), floats(8), floats(8), floats(8)],
            {"outputs": 4},
        ),
        (
            "SkipSimplifiedLayerNormalization",
            [floats(2, 3, 8), floats(2, 3, 8), floats(8)],
            {"outputs": [1, 0, 0, 1]},
        ),
        ("SkipSimplifiedLayerNormalization", [*floats(2, 2, 3, 8), floats(8)], {"outputs": 4}),
        (
            "EmbedLayerNormalization",
            [
                integers(0, 9, 2, 5, dtype=I32),
                MASK,
                *map(Fixed, (floats(9, 8), floats(7, 8), floats(2, 8), floats(8), floats(8))),
                MASK,
            ],
            {"outputs": 3},
        ),
        ("RotaryEmbedding", [floats(2, 5, 32), integers(0, 16, 2, 5), *TABLES], {}),
        ("RotaryEmbedding", [floats(2, 3, 5, 16), np.array([4]), *TABLES], {"interleaved": 1}),
        (
            "RotaryEmbedding",
            [floats(2, 5, 48), integers(0, 16, 2, 5), *TABLES],
            {"num_heads": 2, "rotary_embedding_dim": 16},
        ),
        (
            "GatherBlockQuantized",
            [Fixed(integers(0, 256, 9, 16, dtype=U8)), integers(0, 9, 2, 3), Fixed(floats(9, 2))],
            {"block_size": 16},
        ),
    ],
)
def test_layer(operator, inputs, options):
    microsoft(operator, *inputs, **options)


def test_simplified_layer_norm():
    agree("SimplifiedLayerNormalization", floats(2, 3, 8), floats(8), epsilon=1e-3, outputs=2)
    agree("SimplifiedLayerNormalization", floats(2, 8) * 1e6, np.float16(floats(8)))


@pytest.mark.parametrize(
    ("activation", "second"), [("Selu", "gamma"), ("ParametricSoftplus", "beta"), ("Celu", "beta")]
)
def test_fused_activations(activation, second):
    numbers = {"activation_alpha": 2.0, f"activation_{second}": 0.7}
    microsoft("FusedGemm", floats(3, 4), floats(4, 5), activation=activation, **numbers)


@pytest.mark.parametrize(
    ("channels_last", "skip"), [(1, ()), (0, ()), (1, (2, 6)), (1, (2, 3, 4, 6))]
)
def test_group_norm(channels_last, skip):
    """ONNX Runtime has it only for GPUs, so its GroupNormalization is the judge."""
    x, (gain, shift, bias), added = floats(2, 3, 4, 6), floats(3, 6), floats(*skip)
    total = x + bias + (added[:, None, None] if len(skip) == 2 else added) if skip else x
    plain = [total.transpose(0, 3, 1, 2), gain, shift]
    (y,) = by_onnx_runtime(*model_of("GroupNormalization", plain, 1, 21, {"num_groups": 2}))
    ours = run(
        f"com.microsoft.{'Skip' * bool(skip)}GroupNorm",
        *([x, gain, shift] if channels_last else plain),
        *[added, bias] * bool(skip),
        outputs=1 + bool(skip),
        groups=2,
        activation=channels_last,
        channels_last=channels_last,
    )
    y = (y / (1 + np.exp(-y))).transpose(0, 2, 3, 1) if channels_last else y
    assert_all_close(ours, [y, total] if skip else [y], 5)


@pytest.mark.parametrize("opset", [11, 13])
def test_a_quantised_softmax_is_along_the_last_axis(opset):
    steps = [np.zeros((1, 2, 4), U8), *map(Fixed, (F32(1), U8(0), F32(1 / 256), U8(0)))]
    model, feeds = model_of("com.microsoft.QLinearSoftmax", steps, 1, 21, {"opset": opset})
    assert (opweld.load(model.SerializeToString()).run(feeds)["y0"] == 256 / 4).all()


def test_a_quantised_vector_by_scaled_columns():
    a, b = integers(0, 99, 4, dtype=U8), integers(0, 99, 4, 3, dtype=U8)
    microsoft("MatMulIntegerToFloat", a, b, floats(1), floats(3), U8([5]), U8([1, 2, 3]))


@pytest.mark.parametrize("each", [(2,), (2, 20)])
def test_lstm_with_quantised_weights(each):
    w, r = (integers(-60, 60, 2, n, 20, dtype=np.int8) for n in (3, 5))
    x, rest = floats(6, 2, 3), [Fixed(floats(2, 40)), I32([6, 4]), *floats(2, 2, 2, 5) / 2, None]
    scale, zero = abs(floats(*each)) / 200 + 0.002, np.full(each, 0, np.int8)
    options = {"hidden_size": 5, "direction": "bidirectional", "outputs": 3}
    inputs = [x, Fixed(w), Fixed(r), *rest, *map(Fixed, (scale, zero) * 2)]
    microsoft("DynamicQuantizeLSTM", *inputs, looser=3000, **options)  # it rounds its states too
    exact = (Fixed((y * scale.reshape(2, 1, -1)).swapaxes(1, 2)) for y in (w, r))
    ours = run("com.microsoft.DynamicQuantizeLSTM", *inputs, **options)
    assert_all_close(ours, run("LSTM", x, *exact, *rest, **options))


@pytest.mark.parametrize("columns", [(), (24,)])
@pytest.mark.parametrize("mask", [MASK, I32([5, 3])])
def test_quantised_attention(columns, mask):
    x, w = integers(0, 256, 2, 2, 6, dtype=U8), integers(0, 128, 6, 24, dtype=U8)
    scales = F32([0.01]), Fixed(abs(floats(*columns)) / 99)
    zeros = U8([120]), Fixed(integers(50, 70, *columns, dtype=U8))
    inputs = (x, Fixed(w), Fixed(floats(24)), *scales, mask, *zeros, floats(2, 2, 2, 3, 4))
    microsoft("QAttention", *inputs, outputs=2, num_heads=2, unidirectional=1)


@pytest.mark.parametrize(
    "mask",
    [
        None,
        MASK,
        I32([5, 3]),
        I32([5, 4, 0, 1]),
        I32([5, 3, 0, 5, 10, 0, 5, 8]),
        I32([[1], [0]]),
        I32([[0]]),
        integers(0, 2, 2, 5, 5, dtype=I32) | np.eye(5, dtype=I32),
    ],
)
@pytest.mark.parametrize("unidirectional", [0, 1])
def test_attention(mask, unidirectional):
    weights = Fixed(floats(6, 24)), Fixed(floats(24))
    microsoft(
        "Attention",
        floats(2, 5, 6),
        *weights,
        mask,
        None,
        floats(1, 2, 5, 5),
        num_heads=2,
        unidirectional=unidirectional,
    )


def test_a_mask_of_no_known_length_is_an_error():
    with pytest.raises(opweld.Error, match="mask_index must have the shape"):
        run(
            "com.microsoft.Attention",
            floats(2, 5, 6),
            floats(6, 24),
            None,
            I32([5] * 3),
            num_heads=2,
        )


def test_attention_with_a_past():
    weights = Fixed(floats(6, 24)), Fixed(floats(24))
    microsoft(
        "Attention",
        floats(2, 2, 6),
        *weights,
        MASK,
        floats(2, 2, 2, 3, 4),
        outputs=2,
        num_heads=2,
        unidirectional=1,
        scale=0.3,
    )


@pytest.mark.parametrize(
    ("inputs", "options"),
    [
        ([floats(2, 3, 8), floats(2, 5, 8), floats(2, 5, 12), floats(28), MASK], {}),
        (
            [
                floats(2, 3, 8),
                floats(2, 2, 5, 4),
                floats(2, 2, 5, 4),
                None,
                I32([5, 2]),
                floats(2, 1, 3, 5),
            ],
            {},
        ),
        (
            [
                *(floats(2, 2, 8) for _ in range(3)),
                floats(24),
                MASK,
                None,
                floats(2, 2, 3, 4),
                floats(2, 2, 3, 4),
            ],
            {"outputs": 3, "unidirectional": 1},
        ),
    ],
)
def test_multi_head_attention(inputs, options):
    microsoft("MultiHeadAttention", *inputs, num_heads=2, **options)


@pytest.mark.parametrize(("queries", "keys", "past"), [(3, 5, 0), (1, 4, 0), (4, 2, 0), (3, 4, 2)])
def test_causal_attention_counts_from_the_past(queries, keys, past):
    cache = list(floats(2, 2, 2, past, 4)) if past else []
    inputs = (floats(2, queries, 8), *floats(2, 2, keys, 8), None, None, None, *cache)
    microsoft("MultiHeadAttention", *inputs, outputs=1 + len(cache), num_heads=2, unidirectional=1)


def grouped(new, past, lengths, *later, **options):
    batch = len(lengths)
    parts = (floats(batch, new, 16 * heads) for heads in (2, 1, 1))
    inputs = (*parts, *floats(2, batch, 1, past, 16), I32(lengths) - 1, I32(new + past), *later)
    microsoft("GroupQueryAttention", *inputs, outputs=3, num_heads=2, kv_num_heads=1, **options)


@pytest.mark.parametrize(("past", "lengths"), [(0, [3, 3]), (2, [5])])
def test_a_first_prompt_counts_on_from_its_first_position(past, lengths):
    grouped(
        3, past, lengths, *TABLES, np.array([[5, 9, 2], [1, 1, 1]][: len(lengths)]), do_rotary=1
    )


def test_a_query_that_sees_no_key_gives_zeros():
    grouped(4, 0, [2, 4], local_window_size=1)
    bias = floats(1, 2, 4, 4)
    bias[0, 0, 1], bias[0, 1, 2] = -np.inf, np.finfo(F32).min
    grouped(4, 0, [4], None, None, None, bias)


def test_options_of_group_query_attention_are_refused_only_if_they_are_on():
    grouped(1, 2, [3], qk_output=0, k_quant_type="NONE", qk_norm_epsilon=1e-6)
    with pytest.raises(opweld.Error, match="qk_output is not supported"):
        grouped(1, 2, [3], qk_output=1)
    with pytest.raises(opweld.Error, match="q_norm_weight is not supported"):
        grouped(1, 2, [3], *[None] * 7, floats(16), floats(16))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_rotary": 1},
        {"do_rotary": 1, "rotary_interleaved": 1},
        {"local_window_size": 2},
        {"softcap": 2.0, "smooth_softmax": 1},
    ],
    ids=str,
)
@pytest.mark.parametrize(("new", "past", "lengths"), [(4, 0, [4, 4]), (1, 5, [6, 3]), (3, 2, [5])])
@pytest.mark.parametrize("packed", [False, True])
def test_group_query_attention(options, new, past, lengths, packed):
    batch = len(lengths)
    parts = [floats(batch, new, 16 * heads) for heads in (4, 2, 2)]
    parts = [np.concatenate(parts, -1), None, None] if packed else parts
    cache = (floats(batch, 2, past, 16) for _ in range(2))
    tables = TABLES * options.get("do_rotary", 0)
    microsoft(
        "GroupQueryAttention",
        *parts,
        *cache,
        I32(lengths) - 1,
        I32(new + past),
        *tables,
        outputs=3,
        num_heads=4,
        kv_num_heads=2,
        **options,
    )


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_matmul_with_few_bits(bits, has_zeros):
    codes, scales = integers(0, 256, 6, 3, 2 * bits, dtype=U8), floats(6, 3)
    zeros = Fixed(integers(0, 256, 6, -(-3 * bits // 8), dtype=U8)) if has_zeros else None
    microsoft(
        "MatMulNBits",
        floats(2, 5, 40),
        Fixed(codes),
        Fixed(scales),
        zeros,
        K=40,
        N=6,
        bits=bits,
        block_size=16,
    )


class Samples(quantization.CalibrationDataReader):
    def __init__(self):
        self.left = iter([{"x": floats(2, 3, 12, 12)} for _ in range(8)])

    def get_next(self):
        return next(self.left, None)


STATIC = partial(
    quantization.quantize_static,
    per_channel=True,
    activation_type=quantization.QuantType.QUInt8,
    reduce_range=True,
)
QUANTISERS = {
    "pairs": lambda *paths: STATIC(*paths, Samples(), quant_format=quantization.QuantFormat.QDQ),
    "operators": lambda *paths: STATIC(
        *paths, Samples(), quant_format=quantization.QuantFormat.QOperator
    ),
    "dynamic": partial(quantization.quantize_dynamic, weight_type=quantization.QuantType.QUInt8),
}


@pytest.mark.parametrize("name", QUANTISERS)
def test_a_quantised_network_multiplies_integers(name, tmp_path):
    graph = """(float[n,3,12,12] x) => (float[n,10] y) {
        a = Conv<pads=[1,1,1,1]>(x, w1, b1)
        b = Relu(a)
        c = Conv<pads=[1,1,1,1], group=16>(b, w2)
        d = Sigmoid(c)
        e = Mul(b, d)
        f = Add(e, b)
        g = Concat<axis=1>(f, e)
        h = AveragePool<kernel_shape=[4,4], strides=[4,4]>(g)
        i = Flatten(h)
        j = Gemm<transB=1>(i, w3, b3)
        y = MatMul(j, w4)
    }"""
    shapes = {
        "w1": (16, 3, 3, 3),
        "b1": (16,),
        "w2": (16, 1, 3, 3),
        "w3": (40, 288),
        "b3": (40,),
        "w4": (40, 10),
    }
    exact, small = tmp_path / "float.onnx", tmp_path / "int8.onnx"
    onnx.save(
        onnx_model(graph, **{name: floats(*shape) / 4 for name, shape in shapes.items()}), exact
    )
    QUANTISERS[name](exact, small)
    model, feeds = opweld.load(small), {"x": floats(64, 3, 12, 12)}
    assert "packed_" not in model.report() and "dot_conv" in model.report()
    truth = onnx_runtime(exact, 1)(feeds)
    ours, theirs = list(model.run(feeds).values()), onnx_runtime(small, 1)(feeds)
    assert distance(ours, truth) <= 1.1 * distance(theirs, truth)
