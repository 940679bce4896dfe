"""PaddleOCR's published models, from a folder that has one folder for each. None is downloaded."""

import math
import shutil
import struct
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from benchmarks.workloads import page_of_text
from opweld import opset
from opweld.formats.paddle import reader
from opweld.formats.paddle.messages import decoded
from opweld.formats.paddle_paths import graph_file
from opweld.opset.interpreter import Interpreter


class Published(NamedTuple):
    title: str
    usual: tuple[int, int, int]  # batch, height and width
    other: tuple[int, int, int]


PUBLISHED = {
    "lcnet_textline_ori": Published("PP-LCNet_x0_25_textline_ori", (1, 80, 160), (3, 80, 160)),
    "ppocr_v3_det": Published("ch_PP-OCRv3_det", (1, 640, 640), (2, 160, 288)),
    "ppocr_v5_mobile_det": Published("PP-OCRv5_mobile_det", (1, 640, 640), (2, 160, 288)),
    "ppocr_v5_mobile_rec": Published("PP-OCRv5_mobile_rec", (1, 48, 320), (3, 48, 200)),
    "slanet_json": Published("SLANet", (1, 488, 488), (2, 256, 320)),
}


def pictures(batch, height, width):
    """Of text, since a detector answers noise with zeros."""
    page = np.asarray(page_of_text(), np.float32).transpose(2, 0, 1) / 127.5 - 1
    dense = np.tile(page[:, 48:, 50:250], 4)  # where every line has words
    return {"x": np.stack([dense[:, 40 * i :][:, :height, :width] for i in range(batch)])}


def write_weights(path, weights):
    """A `.pdiparams` file of float32 arrays."""
    with path.open("wb") as file:
        for _, array in sorted(weights.items()):
            header = decoded("Tensor", b"")
            header.dtype, header.shape[:] = 5, array.shape
            file.write(struct.pack("<IQIi", 0, 0, 0, header.ByteSize()))
            file.write(header.SerializeToString() + array.astype(np.float32).tobytes())


class _Calibration(Interpreter):
    """Scales the weights of each product in turn, so that its results have a spread of 1."""

    def __init__(self, weights):
        super().__init__()
        self._weights = weights

    def operation(self, op, operands):
        if op.definition is opset.while_:
            raise StopIteration  # what remains is shallow
        results = super().operation(op, operands)
        is_product = op.definition in (opset.conv, opset.conv_transpose, opset.matmul)
        if is_product and op.operands[1].name in self._weights:
            self._weights[op.operands[1].name] /= (spread := results[0].std())
            return [results[0] / spread]
        return results


def _random(name, shape, random):
    noise = random.standard_normal(shape, np.float32)
    if len(shape) > 1:
        return noise / math.sqrt(max(shape))
    is_gain_or_variance = name.endswith((".w_0", ".w_2"))
    return noise / 10 + is_gain_or_variance


def with_weights(published, folder):
    """A copy of a model. If it has only a graph, it gets random weights that keep signals alive."""
    graph = graph_file(shutil.copytree(published, folder, copy_function=shutil.copyfile))
    folder.chmod(0o755)
    if not (path := graph.with_suffix(".pdiparams")).exists():
        random, parameters = np.random.default_rng(0), reader.parse(graph).parameters
        weights = {name: _random(name, shape, random) for name, (_, shape) in parameters.items()}
        write_weights(path, weights)
        sample = pictures(*PUBLISHED[published.name].other)["x"]
        with suppress(StopIteration):
            _Calibration(weights).block(reader.read(graph).module.body, [sample])
        write_weights(path, weights)
    return folder
