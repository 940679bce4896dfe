"""Operators whose pattern of access depends on data: indexing, ordering and resampling."""

import numpy as np

from benchmarks.sweep.case import Operand, distinct, integers, mask, node, normal, uniform, weight


def _boxes(sizes, side):
    """Corners, in a picture with this side."""

    def draw(random, shape):
        corner = random.uniform(0, 0.8 * side, (*shape[:-1], 2))
        return np.concatenate([corner, corner + random.uniform(0.05, 0.2, corner.shape) * side], -1)

    return Operand(sizes, "float32", draw)


def _regions(random, shape):
    return np.pad(_boxes("", 37).draw(random, shape), ((0, 0), (1, 0)))


def _pooled_places(_, shape):
    plane, row, column = np.indices((shape[1], *shape[2:]))
    return (((plane * shape[2] + row) * 2 * shape[3] + column) * 2).reshape(shape)


def _resize(sizes, *scales, dtype="float32", **attributes):
    x = normal(sizes) if dtype == "float32" else integers(sizes, 0, 256, dtype)
    return node("Resize", x, None, list(map(float, scales)), **attributes)


def _one_target_for_each_row(random, shape):
    return np.broadcast_to(random.integers(0, 2708, (shape[0], 1)), shape)


_EDGES = Operand("10556?x64", "int64", _one_target_for_each_row)

CASES = [
    node("TopK", "1x672000?", [300], outputs=2),
    node("TopK", "1x128256", [50], outputs=2),
    node("TopK", "1024?x1024?", [20], outputs=2),
    node("TopK", "4096x64", [2], outputs=2),
    node("TopK", "1x21x128x128", [1], axis=1, outputs=2),
    node("TopK", "64x1000", [1], outputs=2),
    node("TopK", "1x32000", [32000], outputs=2),
    node("TopK", "1000x256", [10], axis=0, largest=0, outputs=2),
    node("TopK", distinct("16x10000", 1 << 30), [100], outputs=2),
    node("ArgMax", "1x128256", axis=1),
    node("ArgMax", "128?x6625", axis=1),
    node("ArgMax", "1x21x256?x256?", axis=1),
    node("ArgMax", "100000x4", axis=1),
    node("ArgMin", "1024x1024", axis=1),
    node("Hardmax", "512x1000"),
    node("CumSum", "64?x4096?", 1),
    node("CumSum", "4096x64", 0),
    node("CumSum", "1x500000", 1),
    node("CumSum", integers("32x512", 0, 2), 1),
    node("CumProd", uniform("4096x64", 0.9, 1), 1, opset=26),
    node("Unique", integers("100000?", 0, 5000), outputs=4),
    node("Unique", integers("20000", 0, 1 << 40)),
    node("NonZero", mask("512?x512?", 0.02)),
    node("NonZero", mask("300000")),
    node("Compress", "25200?x85", mask("25200?", 0.1), axis=0),
    node("Compress", "300000", mask("300000")),
    node("NonMaxSuppression", _boxes("1x1000?x4", 640), uniform("1x1x1000?", 0, 1), 300, 0.5),
    node("NonMaxSuppression", _boxes("1x8400x4", 640), normal("1x80x8400"), 100, 0.5, 2.5),
    node("Gather", weight("30522x384"), integers("8?x128?", 0, 30522)),
    node("Gather", "2708?x64", integers("10556?", 0, 2708)),
    node("Gather", "100000x3", integers("200000", 0, 100000)),
    node("Gather", "1000000", integers("200000", 0, 1000000)),
    node("Gather", "256x4096", integers("1024", 0, 4096), axis=1),
    node("Gather", "32x128x768", 0, axis=1),
    node("GatherElements", "512?x1000", integers("512?x100", 0, 1000), axis=1),
    node("GatherElements", "8400x256", integers("300x256", 0, 8400), axis=0),
    node("GatherND", "256x256x64", integers("10000?x2", 0, 256)),
    node("GatherND", "512x512", integers("100000x2", 0, 512)),
    node("GatherND", "8x1024x64", integers("8x512x1", 0, 1024), batch_dims=1),
    node("ScatterND", "20000?x64", distinct("5000?x1", 20000), "5000?x64"),
    node("ScatterND", "1000000", distinct("100000x1", 1000000), "100000"),
    node("ScatterND", "2708x64", integers("10556x1", 0, 2708), "10556x64", reduction="add"),
    node("ScatterElements", "2708?x64", _EDGES, "10556?x64", reduction="add"),
    node("ScatterElements", "2708?x64", _EDGES, "10556?x64", reduction="max"),
    node("ScatterElements", "512x1000", integers("512x1", 0, 1000), "512x1", axis=1),
    node("Scatter", "32x32000", distinct("32x50", 32000), "32x50", axis=1, opset=10),
    node("TensorScatter", "1x8x1024x64", "1x8x1x64", integers("1", 0, 1024), opset=24),
    node("OneHot", integers("2048?", 0, 256), 256, [0.0, 1.0]),
    node("OneHot", integers("1x128x128", 0, 21), 21, [0.0, 1.0], axis=1),
    node("ReverseSequence", "200?x16?x256", integers("16?", 100, 200)),
    node(
        "TfIdfVectorizer",
        integers("64x200", 0, 100),
        mode="TF",
        min_gram_length=1,
        max_gram_length=1,
        max_skip_count=0,
        ngram_counts=[0],
        ngram_indexes=list(range(100)),
        pool_int64s=list(range(100)),
    ),
    _resize("1?x128x40?x40?", 1, 1, 2, 2),
    _resize("1?x64x64?x64?", 1, 1, 2, 2, mode="linear"),
    _resize(
        "1x21x64x64", 1, 1, 8, 8, mode="linear", coordinate_transformation_mode="align_corners"
    ),
    _resize("1x3x720?x1280?", 1, 1, 0.5, 0.5, mode="linear"),
    _resize("1x3x720x1280", 1, 1, 0.3, 0.3, mode="linear", antialias=1),
    _resize("1x3x480?x640?", 1, 1, 0.5, 0.5, mode="cubic", antialias=1),
    _resize("1x3x256x256", 1, 1, 2, 2, mode="cubic"),
    _resize("1x480x640x3", 1, 0.7, 0.7, 1, dtype="uint8"),
    _resize("1x240x320x3", 1, 2, 2, 1, mode="linear"),
    _resize("1x16x24x24x24", 1, 1, 2, 2, 2, mode="linear"),
    _resize("1x256x500", 1, 1, 8),
    _resize("1x480x640x3", 1, 0.5, 0.5, 1, mode="cubic", antialias=1),
    _resize("1x3x1080x1920", 1, 1, 0.125, 0.125, mode="linear"),
    _resize(
        "1x512x10x10", 1, 1, 2, 2, coordinate_transformation_mode="asymmetric", nearest_mode="floor"
    ),
    node("Upsample", "1x64x64x64", [1.0, 1.0, 2.0, 2.0], opset=9),
    node("GridSample", "1?x3x256?x256?", uniform("1?x256?x256?x2", -1, 1)),
    node("GridSample", "8x32x80x80", uniform("8x300x4x2", -1.1, 1.1)),
    node("GridSample", "1x64x64x64", uniform("1x64x64x2", -1, 1), mode="nearest"),
    node("GridSample", "1x3x128x128", uniform("1x128x128x2", -1, 1), mode="cubic"),
    node("GridSample", "1x4x32x32x32", uniform("1x32x32x32x3", -1, 1), padding_mode="border"),
    node("AffineGrid", "4x2x3", [4, 3, 256, 256]),
    node(
        "RoiAlign",
        *("1x256x50?x50?", _boxes("100?x4", 50), integers("100?", 0, 1)),
        output_height=7,
        output_width=7,
        sampling_ratio=2,
    ),
    node(
        "RoiAlign",
        *("1x64x100x100", _boxes("50x4", 100), integers("50", 0, 1)),
        output_height=14,
        output_width=14,
    ),
    node("MaxRoiPool", "1x256x38x38", Operand("64x5", "float32", _regions), pooled_shape=[7, 7]),
    node(
        "MaxUnpool",
        *("1x64x56x56", Operand("1x64x56x56", "int64", _pooled_places)),
        kernel_shape=[2, 2],
        strides=[2, 2],
    ),
    node("Col2Im", "1?x576x3136", [56, 56], [3, 3], pads=[1] * 4),
    node("Col2Im", "1x288x784", [56, 56], [3, 3], strides=[2, 2], pads=[1] * 4),
    node("Col2Im", "1x768x196", [224, 224], [16, 16], strides=[16, 16]),
    node("Col2Im", "1x1024x400", [1, 103168], [1, 1024], strides=[1, 256]),
]
