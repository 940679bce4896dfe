"""Matrix products, attention and recurrent layers."""

import numpy as np

from benchmarks.sweep.case import integers, mask, node, normal, weight

_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def _recurrent(operator, x, hidden, **attributes):
    ways, rows = 1 + ("direction" in attributes), _GATES[operator] * hidden
    shapes = (f"{rows}x{normal(x).shape[-1]}", f"{rows}x{hidden}", f"{2 * rows}")
    weights = (weight(f"{ways}x{shape}") for shape in shapes)
    return node(operator, x, *weights, hidden_size=hidden, **attributes)


_BYTES = integers("128?x768", 0, 256, "uint8")
_WEIGHT_BYTES = weight(integers("768x768", -63, 64, "int8"))  # larger ones saturate the peer's sums

CASES = [
    node("MatMul", "1?x128?x768", weight("768x3072")),
    node("MatMul", "1?x768", weight("768x3072")),
    node("MatMul", "1x256", weight("256x1024")),
    node("MatMul", "4?x2048", weight("2048x2048")),
    node("MatMul", "1?x384", "384x20000?"),
    node("MatMul", "20000?x384", "384"),
    node("MatMul", "20000x384", "384x4"),
    node("MatMul", "512?x512?", "512?x512?"),
    node("MatMul", "100000?x3", weight("3x3")),
    node("MatMul", "20000x3", weight("3x64")),
    node("MatMul", "20000x64", weight("64x1")),
    node("MatMul", "50000x16", weight("16x16")),
    node("MatMul", "20000x32", weight("32x16")),
    node("MatMul", "20000x12", weight("12x32")),
    node("MatMul", "50000x9", weight("9x4")),
    node("MatMul", "2000x16x16", "2000x16x16"),
    node("MatMul", "1x1024?x3", "1x3x1024?"),
    node("MatMul", "16x100000", "100000x16"),
    node("MatMul", "20000?x4x4", "20000?x4x4"),
    node("MatMul", "192x49x32", "192x32x49"),
    node("MatMul", "12x128?x64", "12x64x128?"),
    node("MatMul", "32x1x1024?", "32x1024?x64"),
    node("MatMul", weight("256x256"), "8x256x196"),
    node("MatMul", normal("256x512", "float64"), weight("512x512", "float64")),
    node("MatMul", normal("128x768", "float16"), weight("768x768", "float16")),
    node("MatMul", *[integers("256x256", -100, 100, "int32")] * 2),
    node("Gemm", "1?x384", "20000?x384", transB=1),
    node("Gemm", "16x384", "20000x384", transB=1),
    node("Gemm", "1?x2048", weight("1000x2048"), weight("1000"), transB=1),
    node("Gemm", "256x1024", weight("1024x1024"), weight("1024"), transB=1),
    node("Gemm", "1024x384", "1024x1536", transA=1),
    node("MatMulInteger", _BYTES, _WEIGHT_BYTES, np.uint8(128)),
    node("MatMulInteger", integers("1x768", 0, 256, "uint8"), _WEIGHT_BYTES, np.uint8(128)),
    node(
        "QLinearMatMul",
        *(_BYTES, 0.02, np.uint8(128), _WEIGHT_BYTES, 0.02, np.int8(0), 1.0, np.uint8(128)),
    ),
    node("Einsum", "1x128?x12x64", "1x128?x12x64", equation="bqhd,bkhd->bhqk"),
    node("Einsum", "1x100x256", "1x256x64x64", equation="bqc,bchw->bqhw"),
    node("Einsum", "4096x256", "4096x256", equation="nd,nd->n"),
    node("Einsum", "64x128", "64x128", equation="bi,bj->bij"),
    node("Einsum", "1x64x100x25", weight("25x25"), equation="nctv,vw->nctw"),
    node("Det", "10000x3x3"),
    node("Det", "4x64x64"),
    node("Attention", *["1?x12x256?x64"] * 3, opset=23),
    node("Attention", *["1x8x1024x64"] * 3, is_causal=1, opset=23),
    node("Attention", "1x32x1x128", *["1x8x2048?x128"] * 2, opset=23),
    node("Attention", "1x12x1x64", *["1x12x512?x64"] * 2, opset=23),
    node("Attention", "1x14x1x64", *["1x1x4096x64"] * 2, opset=23),
    node("Attention", "1x16x128x64", *["1x4x128x64"] * 2, is_causal=1, opset=23),
    node("Attention", "1x8x4096x40", *["1x8x77x40"] * 2, opset=23),
    node("Attention", *["64x3x49x32"] * 3, opset=23),
    node("Attention", *["4x6x128x64"] * 3, mask("4x1x128x128", 0.9), opset=23),
    node("RotaryEmbedding", "1x32x256?x128", *["1x256?x64"] * 2, opset=23),
    node("RotaryEmbedding", "1x32x256x128", *["1x256x64"] * 2, interleaved=1, opset=23),
    *(_recurrent("LSTM", f"100?x1?x{hidden}", hidden) for hidden in (128, 256, 512)),
    *(
        _recurrent("GRU", f"100?x1x{hidden}", hidden, linear_before_reset=1)
        for hidden in (128, 512)
    ),
    _recurrent("GRU", "100x1x256", 256),
    _recurrent("GRU", "60x3x200", 200, linear_before_reset=1, direction="bidirectional"),
    _recurrent("GRU", "50x16x128", 128, linear_before_reset=1),
    _recurrent("LSTM", "50?x32?x256", 256),
    _recurrent("LSTM", "80x1x512", 256, direction="bidirectional"),
    _recurrent("LSTM", "1000x1x16", 32),
    _recurrent("LSTM", "1x1x256", 256),
    _recurrent("RNN", "100x1x256", 256),
]
