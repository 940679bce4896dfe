"""Reductions, normalisations, losses and Fourier transforms."""

import numpy as np

from benchmarks.sweep.case import graph, integers, node, normal, uniform, weight

_ROWS, _IMAGE = "512x768", "1x64x112x112"
_OTHERS = "ReduceL1 ReduceL2 ReduceLogSumExp ReduceMin ReduceSumSquare"
_LAYOUTS = [
    ("512?x768", [1]),
    ("512?x768", [0]),
    ("100000?x3", [1]),
    ("100000x3", [0]),
    ("1x1000000", [1]),
    (_IMAGE, [1]),
    ("1x512x14x14", [2, 3]),
    ("1x64x1024x20", [3]),
]


def _per_channel(count, channels):
    return [weight(uniform(str(channels), 0.5, 1.5))] * count


def _windowed(window):
    return graph(window, f"w = {window}(x1) y0 = Mul(x0, w)", "1000x400", 400)


CASES = [
    *(node(name, *layout) for name in ("ReduceSum", "ReduceMax") for layout in _LAYOUTS),
    *(node(name, _ROWS, [axis]) for name in _OTHERS.split() for axis in (0, 1)),
    node("ReduceMean", "8?x128?x384", [1]),
    node("ReduceMean", "1x128x3072", [2]),
    node("ReduceMean", "8x64x56x56", [0, 2, 3]),
    node("ReduceLogSum", uniform(_ROWS, 0, 1), [1]),
    node("ReduceProd", uniform("100000x4", 0.5, 1.5), [1]),
    node("ReduceSum", integers(_ROWS, 0, 100), [1]),
    node("ReduceSum", normal(_ROWS, "float64"), [1]),
    node("ReduceMax", integers(_IMAGE, 0, 256, "uint8"), [1]),
    node("Softmax", "1?x12x256?x256?"),
    node("Softmax", "1x128256"),
    node("Softmax", "1?x21x256?x256?", axis=1),
    node("Softmax", "1x16x4x8400", axis=1),
    node("Softmax", "100000?x2"),
    node("Softmax", "64x3x49x49"),
    node("Softmax", normal(_ROWS, "float64")),
    node("LogSoftmax", "32?x32000"),
    node("LogSoftmax", "4096?x10?"),
    node("LogSoftmax", "1x21x256x256", axis=1),
    node("LayerNormalization", "1?x512?x768", *_per_channel(2, 768)),
    node("LayerNormalization", "1x16384x32", *_per_channel(2, 32)),
    node("LayerNormalization", "1x1x4096", *_per_channel(2, 4096)),
    node("LayerNormalization", normal(_ROWS, "float16"), *[weight("768", "float16")] * 2),
    node("RMSNormalization", "1x128?x2048", *_per_channel(1, 2048), opset=23),
    node("SimplifiedLayerNormalization", "1x128x2048", *_per_channel(1, 2048), axis=-1),
    node("BatchNormalization", "1?x64x112?x112?", *_per_channel(4, 64)),
    node("BatchNormalization", "4096x128", *_per_channel(4, 128)),
    node("BatchNormalization", "8x512x7x7", *_per_channel(4, 512)),
    node("InstanceNormalization", "1?x64x128?x128?", *_per_channel(2, 64)),
    node("InstanceNormalization", "1x3x512x512", *_per_channel(2, 3)),
    node("GroupNormalization", "1?x320x64?x64?", *_per_channel(2, 320), num_groups=32),
    node("GroupNormalization", "1x512x4000", *_per_channel(2, 512), num_groups=1),
    node("MeanVarianceNormalization", "4x64x56x56"),
    node("LpNormalization", "2000?x384"),
    node("LpNormalization", "1x256x60x80", axis=1),
    node("LRN", "1x96x55x55", size=5),
    node("GlobalAveragePool", "1?x2048x7?x7?"),
    node("GlobalAveragePool", _IMAGE),
    node("GlobalMaxPool", "1x1024x1024"),
    node("GlobalLpPool", "1x512x28x28"),
    node("SoftmaxCrossEntropyLoss", "128?x32000", integers("128?", 0, 32000)),
    node("SoftmaxCrossEntropyLoss", "2x21x128x128", integers("2x128x128", 0, 21)),
    node("NegativeLogLikelihoodLoss", "4096x1000", integers("4096", 0, 1000)),
    node("DFT", "200?x512x1", onesided=1),
    node("DFT", "200x400x1", onesided=1),
    node("DFT", "1x65536x2"),
    node("DFT", "64x1024x2", inverse=1),
    node("STFT", "1x64000?x1", 160, weight("400")),
    node("STFT", "1x64000x1", 256, weight("1024")),
    *map(_windowed, ("HannWindow", "HammingWindow", "BlackmanWindow")),
    graph(
        "MelWeightMatrix",
        "w = MelWeightMatrix(x1, x2, x3, x4, x5) y0 = MatMul(x0, w)",
        *("1000x257", 40, 512, 16000, np.float32(0), np.float32(8000)),
    ),
]
