"""Convolution and pooling."""

import numpy as np

from benchmarks.sweep.case import integers, node, weight


def _same(window, stride, dilation=1):
    """The attributes of a window that is padded to keep its input's size, but for its stride."""
    return {
        "pads": [(size - 1) * dilation // 2 for size in window] * 2,
        **({"strides": [stride] * len(window)} if stride > 1 else {}),
        **({"dilations": [dilation] * len(window)} if dilation > 1 else {}),
    }


def _conv(x, filters, stride=1, dilation=1, **attributes):
    w = weight(filters)
    geometry = _same(w.shape[2:], stride, dilation)
    return node("Conv", x, w, weight(str(w.shape[0])), **geometry | attributes)


def _transposed(x, filters, stride, pad, **attributes):
    rank = len(weight(filters).shape) - 2
    geometry = {"strides": [stride] * rank, "pads": [pad] * 2 * rank}
    return node("ConvTranspose", x, weight(filters), **geometry, **attributes)


def _pool(operator, x, window, stride, **attributes):
    return node(operator, x, kernel_shape=window, **_same(window, stride), **attributes)


_BYTES = integers("1x64x56x56", 0, 256, "uint8")
_SCALE, _ZERO = 0.02, np.uint8(128)


def _quantised(x, filters, **attributes):
    w = weight(integers(filters, -63, 64, "int8"))
    operands = (x, _SCALE, _ZERO, w, _SCALE, np.int8(0), 0.5, _ZERO)
    return node("QLinearConv", *operands, **_same(w.shape[2:], 1), **attributes)


CASES = [
    _conv("1?x64x56?x56?", "64x64x3x3"),
    _conv("1x256x14x14", "256x256x3x3"),
    _conv("1x512x7x7", "512x512x3x3"),
    _conv("1x128x56x56", "128x128x3x3", 2),
    _conv("1?x256x56?x56?", "64x256x1x1"),
    _conv("1x16x160x160", "96x16x1x1"),
    _conv("1x960x1x1", "240x960x1x1"),
    _conv("1?x3x224?x224?", "64x3x7x7", 2),
    _conv("1x3x640x640", "16x3x3x3", 2),
    _conv("1x3x224x224", "384x3x16x16", 16, pads=[0] * 4),
    _conv("1x1x480?x640?", "1x1x5x5"),
    _conv("1x1x256x256", "32x1x3x3"),
    _conv("1x64x256?x256?", "3x64x3x3"),
    _conv("1x32x256x256", "1x32x1x1"),
    _conv("1x8x256x256", "8x8x3x3"),
    _conv("1x256x33x33", "256x256x3x3", dilation=6),
    _conv("1x512x33x33", "256x512x3x3", dilation=24),
    _conv("1x128x17x17", "128x128x1x7"),
    _conv("1?x64x56?x56?", "128x1x3x3", group=64),
    _conv("1?x128x56?x56?", "128x4x3x3", group=32),
    _conv("1x512x14x14", "512x16x3x3", group=32),
    _conv("1x240x28x28", "240x80x1x1", group=3),
    _conv("1?x32x112?x112?", "32x1x3x3", group=32),
    _conv("1x96x112x112", "96x1x3x3", 2, group=96),
    _conv("1x96x56x56", "96x1x7x7", group=96),
    _conv("1x960x7x7", "960x1x5x5", group=960),
    _conv("1x3x512x512", "3x1x11x11", group=3),
    _conv("1?x16x48?x48?x48?", "16x16x3x3x3"),
    _conv("1x1x64x64x64", "16x1x3x3x3"),
    _conv("1x64x8x28x28", "64x64x3x1x1"),
    _conv("1x48x8x28x28", "48x1x3x3x3", group=48),
    _conv("1x1x64000?", "512x1x10", 5),
    _conv("1x80x3000", "384x80x3"),
    _conv("1x64x8000?", "64x64x7", dilation=3),
    _conv("1x32x64000", "1x32x7"),
    _conv("1x256x500?", "256x1x31", group=256),
    _conv("1x768x100", "768x48x128", group=16),
    node("Conv", "1x256x31x31", "256x1x7x7", group=256),
    node("Conv", "1x64x32x32", "64x64x3x3"),
    _transposed("1?x128x64?x64?", "128x64x2x2", 2, 0),
    _transposed("1x128x32x32", "128x64x4x4", 2, 1),
    _transposed("1x64x128x128", "64x3x4x4", 2, 1),
    _transposed("1x64x64x64", "64x1x4x4", 2, 1, group=64),
    _transposed("1x64x32x32", "64x64x3x3", 2, 1, output_padding=[1, 1]),
    _transposed("1x256x200?", "256x128x16", 8, 4),
    _transposed("1x512x2000", "512x1x16", 8, 0),
    _transposed("1x32x16x16x16", "32x16x2x2x2", 2, 0),
    node("DeformConv", "1x64x40x40", weight("64x64x3x3"), "1x18x40x40", pads=[1] * 4),
    node("ConvInteger", _BYTES, weight(integers("64x64x3x3", 0, 128, "uint8")), _ZERO),
    _quantised(_BYTES, "64x64x3x3"),
    _quantised(_BYTES, "256x64x1x1"),
    _quantised(_BYTES, "64x1x3x3", group=64),
    _pool("MaxPool", "1x1x480?x640?", [9, 9], 1),
    _pool("MaxPool", "1?x64x112?x112?", [3, 3], 2),
    _pool("MaxPool", "1x64x224x224", [2, 2], 2),
    _pool("MaxPool", "1x256x20x20", [5, 5], 1),
    _pool("MaxPool", "1x512x19x19", [13, 13], 1),
    _pool("MaxPool", "1x80x128x128", [3, 3], 1),
    _pool("MaxPool", "1x64x112x112", [2, 2], 2, outputs=2),
    _pool("MaxPool", "1x16x48x48x48", [2, 2, 2], 2),
    _pool("MaxPool", "1x128x4000", [4], 4),
    _pool("MaxPool", _BYTES, [3, 3], 2),
    _pool("AveragePool", "1?x128x56?x56?", [2, 2], 2),
    _pool("AveragePool", "1x192x35x35", [3, 3], 1),
    _pool("AveragePool", "1x3x512x512", [11, 11], 1, count_include_pad=1),
    _pool("AveragePool", "1x64x57x57", [3, 3], 2, ceil_mode=1),
    _pool("AveragePool", "32x7x720", [25], 1),
    _pool("LpPool", "1x64x56x56", [3, 3], 2),
]
