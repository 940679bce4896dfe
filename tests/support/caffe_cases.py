"""A small network for each of Caffe's layers, and what OpenCV 4 makes of them."""

import pickle
import re
import subprocess
import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from benchmarks.workloads import wheel_files
from opweld.formats.caffe.weights import MESSAGES

IMAGE = (2, 4, 7, 6)


class Case(NamedTuple):
    """Where OpenCV lacks the layer or an option, `expected` takes the inputs and then the blobs."""

    layers: str
    blobs: tuple = ()  # the shapes of those of the layer "it"
    inputs: tuple = (IMAGE,)  # the shapes or the values of x0, x1 and so on
    expected: Callable | None = None

    def arrays(self):
        random = np.random.default_rng(0)
        given = (*self.inputs, *self.blobs)
        return [np.float32(random.normal(size=x) if type(x) is tuple else x) for x in given]

    def write(self, folder):
        """The .prototxt, with the .caffemodel beside it, and the inputs."""
        arrays, count = self.arrays(), len(self.inputs)
        feeds = {f"x{i}": x for i, x in enumerate(arrays[:count])}
        shapes = {name: " ".join(f"dim: {n}" for n in x.shape) for name, x in feeds.items()}
        inputs = "".join(f'input: "{x}"\ninput_shape {{ {dims} }}\n' for x, dims in shapes.items())
        folder.mkdir(exist_ok=True)
        (folder / "net.prototxt").write_text(inputs + self.layers)
        is_old = "layers {" in self.layers
        (folder / "net.caffemodel").write_bytes(caffemodel({"it": arrays[count:]}, is_old))
        return folder / "net.prototxt", feeds


def caffemodel(layers, is_old=False):
    net = MESSAGES["Net"]()
    for name, arrays in layers.items():
        saved = (net.layers if is_old else net.layer).add(name=name.encode())
        for x in arrays:
            blob = saved.blobs.add(data=[x.tobytes()])
            if is_old:
                blob.num, blob.channels, blob.height, blob.width = (1, 1, 1, 1, *x.shape)[-4:]
            else:
                blob.shape.dim.extend(x.shape)
    return net.SerializeToString()


def layer(kind, fields="", bottoms="x0", tops="y", name="it", message=None):
    message = message or re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", "_", kind).lower()
    ends = [f'bottom: "{x}"' for x in bottoms.split()] + [f'top: "{x}"' for x in tops.split()]
    own = f"{message}_param {{ {fields} }}" if fields else ""
    return f'layer {{ name: "{name}" type: "{kind}" {" ".join(ends)} {own} }}\n'


def convolution(kind, fields, **options):
    return layer(kind, fields, message="convolution", **options)


def ssd(fields, classes=1):
    priors = "min_size: 3 max_size: 5 aspect_ratio: 2 clip: false variance: [0.1, 0.1, 0.2, 0.2]"
    common = f"""num_classes: 3 background_label_id: 0 share_location: {classes == 1}
        confidence_threshold: 0.6 nms_param {{ nms_threshold: 0.3 top_k: 30 }}"""
    layers = (
        layer("PriorBox", priors, "x2 x3", "priors", "priors")
        + layer("Sigmoid", "", "x1", "scores", "scores")
        + layer("DetectionOutput", f"{common} {fields}", "x0 scores priors")
    )
    return Case(layers, inputs=((2, 80 * 4 * classes), (2, 80 * 3), (2, 1, 4, 5), (2, 3, 12, 15)))


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def _lstm(x, goes_on, static, h, c, w, b, w_static, w_hidden):
    outputs = []
    for step, kept in zip(x, goes_on[..., None], strict=True):
        i, f, o, g = np.split(step @ w.T + b + static @ w_static.T + kept * h @ w_hidden.T, 4, -1)
        c = kept * _sigmoid(f) * c + _sigmoid(i) * np.tanh(g)
        outputs.append(h := _sigmoid(o) * np.tanh(c))
    return {"y": np.concatenate(outputs), "h": h, "c": c}


def _rnn(x, goes_on, w, b, w_hidden, w_out, b_out):
    states = [np.zeros((2, 5))]
    for step, kept in zip(x, goes_on[..., None], strict=True):
        states.append(np.tanh(step @ w.T + b + kept * states[-1] @ w_hidden.T))
    return np.tanh(np.stack(states[1:]) @ w_out.T + b_out)


def _windows(x, size, stride=1):
    return np.lib.stride_tricks.sliding_window_view(x, size, (2, 3))[:, :, ::stride, ::stride]


def _masked_pool(x):
    windows = _windows(x, (2, 2), 2).reshape(1, 2, 2, 3, 4)
    row, column = np.divmod(windows.argmax(-1), 2)
    places = (np.arange(2)[:, None] * 2 + row) * 6 + np.arange(3) * 2 + column
    return {"y": windows.max(-1), "places": places}


def _pyramid(x):
    quarters = _windows(x, (2, 3))[:, :, ::2, ::3].max((4, 5))
    return np.concatenate([x.max((2, 3)), quarters.reshape(len(x), -1)], 1)


_POSITIVE, _TIES = (np.random.default_rng(1).uniform(0.5, 2, IMAGE),), ([[[1, 3], [3, 2]]],)
_GOES_ON = [[0, 0], [1, 1], [1, 0], [1, 1]]
_OLD = """layers { name: "it" type: INNER_PRODUCT bottom: "x0" top: "y" blobs_lr: 1 blobs_lr: 2
    inner_product_param { num_output: 5 weight_filler { type: "gaussian" } } }
layers { name: "y" type: RELU bottom: "y" top: "y" }"""

CASES = {
    **{kind: Case(layer(kind)) for kind in "AbsVal BNLL Dropout ReLU6 Sigmoid TanH".split()},  # noqa: SIM905
    "ArgMax": Case(
        layer("ArgMax", "top_k: 2 out_max_val: true", message="argmax"),
        inputs=_TIES,
        expected=lambda _: [[[2, 1], [3, 3]]],
    ),
    "ArgMax of an axis": Case(
        layer("ArgMax", "axis: 1", message="argmax"), expected=lambda x: x.argmax(1, keepdims=True)
    ),
    "BatchNorm": Case(layer("BatchNorm", "eps: 0.01"), ((4,), [1, 2, 3, 4], [9.5])),
    "BatchNorm of the batch": Case(
        layer("BatchNorm", "use_global_stats: false"), ((4,), [1] * 4, [1]), ((1, 4, 7, 6),)
    ),
    "BatchReindex": Case(
        layer("BatchReindex", "", "x0 x1"), (), (IMAGE, [1, 0, 1]), lambda x, _: x[[1, 0, 1]]
    ),
    "Bias": Case(
        layer("Bias", "axis: 1 num_axes: 2"), ((4, 7),), expected=lambda x, b: x + b[..., None]
    ),
    "Clip": Case(layer("Clip", "min: -0.5 max: 1"), expected=lambda x: x.clip(-0.5, 1)),
    "Concat": Case(layer("Concat", "axis: 2", "x0 x1"), inputs=(IMAGE, (2, 4, 3, 6))),
    "Convolution": Case(
        convolution(
            "Convolution",
            "num_output: 6 group: 2 kernel_h: 3 kernel_w: 2 pad_h: 2 pad_w: 1"
            " stride: 2 dilation: 2",
        ),
        ((6, 2, 3, 2), (6,)),
    ),
    "Convolution of a volume": Case(
        convolution("Convolution", "num_output: 3 kernel_size: [1, 2, 3] bias_term: false"),
        ((3, 2, 1, 2, 3),),
        ((1, 2, 3, 4, 5),),
    ),
    "ConvolutionDepthwise": Case(
        convolution("ConvolutionDepthwise", "num_output: 4 kernel_size: 1 bias_term: 0"),
        ((4, 1, 1, 1),),
        expected=lambda x, w: x * w[:, 0],
    ),
    "Crop": Case(layer("Crop", "offset: 2 offset: 1", "x0 x1"), inputs=(IMAGE, (2, 1, 3, 4))),
    "Deconvolution": Case(
        convolution("Deconvolution", "num_output: 6 group: 2 kernel_size: 4 stride: 2 pad: 1"),
        ((4, 3, 4, 4), (6,)),
    ),
    "DetectionOutput": ssd("code_type: CENTER_SIZE keep_top_k: 12"),
    "DetectionOutput with rows to spare": ssd("code_type: CORNER keep_top_k: 100"),
    "DetectionOutput with boxes for each class": ssd("code_type: CENTER_SIZE keep_top_k: 20", 3),
    "DummyData": Case(
        layer("DummyData", "shape { dim: [2, 3] } data_filler { value: 2 }", "", "c", "c")
        + layer("Eltwise", "", "x0 c"),
        inputs=((2, 3),),
        expected=lambda x: x + 2,
    ),
    "ELU": Case(layer("ELU")),
    "Eltwise": Case(layer("Eltwise", "coeff: [2, -1, 0.5]", "x0 x1 x0"), inputs=(IMAGE, IMAGE)),
    "Eltwise MAX": Case(layer("Eltwise", "operation: MAX", "x0 x1"), inputs=(IMAGE, IMAGE)),
    "Embed": Case(
        layer("Embed", "num_output: 3 input_dim: 5"),
        ((5, 3), (3,)),
        ([[4, 0]],),
        lambda _, w, b: w[None, [4, 0]] + b,
    ),
    "Exp": Case(layer("Exp", "base: 2 scale: 0.5 shift: 1")),
    "Filter": Case(
        layer("Filter", "", "x0 x1"), (), ((3, 2), [[1], [0], [2]]), lambda x, _: x[[0, 2]]
    ),
    "Flatten": Case(layer("Flatten", "axis: 1 end_axis: 2")),
    "Im2col": Case(
        convolution("Im2col", "kernel_size: 3 stride: 2"),
        expected=lambda x: _windows(x, (3, 3), 2).transpose(0, 1, 4, 5, 2, 3).reshape(2, 36, 3, 2),
    ),
    "InnerProduct": Case(layer("InnerProduct", "num_output: 5 axis: 2"), ((5, 42), (5,))),
    "InnerProduct transposed": Case(
        layer("InnerProduct", "num_output: 5 transpose: true bias_term: false"),
        ((168, 5),),
        expected=lambda x, w: x.reshape(2, -1) @ w,
    ),
    "Log": Case(
        layer("Log", "base: 10 scale: 2 shift: 1"), (), _POSITIVE, lambda x: np.log10(2 * x + 1)
    ),
    "LRN": Case(layer("LRN", "local_size: 3 alpha: 0.5")),
    "LRN within channels": Case(layer("LRN", "local_size: 3 alpha: 2 norm_region: WITHIN_CHANNEL")),
    "LSTM": Case(
        layer(
            "LSTM",
            "num_output: 5 expose_hidden: true",
            "x0 x1 x2 x3 x4",
            "y h c",
            message="recurrent",
        ),
        ((20, 3), (20,), (20, 6), (20, 5)),
        ((4, 2, 3), [[1, 0], *_GOES_ON[1:]], (2, 6), (1, 2, 5), (1, 2, 5)),
        _lstm,
    ),
    "MVN": Case(layer("MVN", "across_channels: true")),
    "MVN of the mean": Case(layer("MVN", "normalize_variance: false")),
    "Normalize": Case(
        layer("Normalize", "across_spatial: false channel_shared: false", message="norm"), ((4,),)
    ),
    "Normalize the whole": Case(
        layer("Normalize", "across_spatial: true", message="norm"), ((1,),)
    ),
    "Parameter": Case(
        layer("Parameter", "shape { dim: [1, 3] }", "", "p")
        + layer("Eltwise", "operation: PROD", "x0 p", name="y"),
        ((1, 3),),
        ((1, 3),),
        np.multiply,
    ),
    "Permute": Case(layer("Permute", "order: [0, 2, 3, 1]")),
    "Pooling": Case(layer("Pooling", "kernel_size: 3 stride: 2")),
    "Pooling AVE": Case(layer("Pooling", "pool: AVE kernel_size: 3 stride: 2 pad: 1")),
    "Pooling rounded down": Case(layer("Pooling", "kernel_size: 2 stride: 2 ceil_mode: false")),
    "Pooling of all": Case(layer("Pooling", "pool: AVE global_pooling: true")),
    "Pooling with places": Case(
        layer("Pooling", "kernel_size: 2 stride: 2", tops="y places"),
        (),
        ((1, 2, 4, 6),),
        _masked_pool,
    ),
    "Power": Case(layer("Power", "power: 1.5 scale: 2 shift: 1"), inputs=_POSITIVE),
    "PReLU": Case(layer("PReLU"), ((4,),)),
    "PriorBox": Case(
        layer(
            "PriorBox",
            "min_size: [3, 4] max_size: [5, 7] aspect_ratio: [2, 3]"
            " clip: true step: 2 variance: 0.3",
            "x0 x1",
        ),
        inputs=(IMAGE, (2, 3, 14, 13)),
    ),
    "Reduction": Case(
        layer("Reduction", "operation: SUMSQ axis: 2 coeff: 0.5"),
        expected=lambda x: (x * x).sum((2, 3)) / 2,
    ),
    "ReLU": Case(layer("ReLU", "negative_slope: 0.1")),
    "Reshape": Case(layer("Reshape", "shape { dim: [0, -1, 2] } axis: 1")),
    "RNN": Case(
        layer("RNN", "num_output: 5", "x0 x1", message="recurrent"),
        ((5, 3), (5,), (5, 5), (5, 5), (5,)),
        ((4, 2, 3), _GOES_ON),
        _rnn,
    ),
    "Scale": Case(layer("Scale", "bias_term: true"), ((4,), (4,))),
    "Scale by a bottom": Case(layer("Scale", "axis: 0", "x0 x1"), inputs=(IMAGE, (2, 4))),
    "Silence": Case(
        layer("Slice", "axis: 1", tops="y z") + layer("Silence", "", "z", "", "s"),
        expected=lambda x: x[:, :2],
    ),
    "Slice": Case(layer("Slice", "axis: 2 slice_point: [1, 5]", tops="a b c")),
    "Softmax": Case(layer("Softmax")),
    "Split": Case(layer("Split", tops="a b"), expected=lambda x: {"a": x, "b": x}),
    "SPP": Case(layer("SPP", "pyramid_height: 2"), (), ((2, 3, 4, 6),), _pyramid),
    "Swish": Case(layer("Swish", "beta: 2"), expected=lambda x: x * _sigmoid(2 * x)),
    "Threshold": Case(layer("Threshold", "threshold: 0.3"), expected=lambda x: x > 0.3),
    "Tile": Case(layer("Tile", "tiles: 3"), expected=lambda x: np.tile(x, (1, 3, 1, 1))),
    "the old form": Case(_OLD, ((5, 168), (5,))),
}

_OPENCV = """
import pickle, sys, cv2
answers = {}
for name, (graph, weights, feeds) in pickle.load(sys.stdin.buffer).items():
    net = cv2.dnn.readNetFromCaffe(graph, weights)
    net.enableWinograd(False)
    for input, x in feeds.items():
        net.setInput(x, input)
    layers = net.forwardAndRetrieve(net.getUnconnectedOutLayersNames())
    answers[name] = [top for tops in layers for top in tops]
pickle.dump(answers, sys.stdout.buffer)
"""


def opencv_folder():
    """OpenCV 5 has no Caffe reader, and other tests need that version."""
    return wheel_files("opencv-python-headless==4.14.0.94", "*", is_native=True)


def opencv_answers(calls):
    """The outputs for each call, which is a .prototxt, a .caffemodel and the inputs."""
    calls = {name: (str(a), str(b), feeds) for name, (a, b, feeds) in calls.items()}
    command, given = [sys.executable, "-c", _OPENCV], pickle.dumps(calls)
    done = subprocess.run(
        command, input=given, stdout=subprocess.PIPE, cwd=opencv_folder(), check=True
    )
    return pickle.loads(done.stdout)
