"""A small vision transformer with seeded weights, spelled in primitives as an exporter would."""

import math
import time
from functools import partial

import numpy as np

from opweld import opset
from opweld.cli import timing
from opweld.cli.engines import difference
from opweld.dtypes import f32
from opweld.errors import Error, Status
from opweld.ir import Module, Symbol, TensorType, Value, build_module
from opweld.model import load
from opweld.opset.interpreter import interpret

_WIDTH, _HEADS, _PATCH, _LAYERS, _CLASSES = 192, 3, 16, 4, 10
_TOLERANCE = 1e-4


def demo_module() -> Module:
    random = np.random.default_rng(0)

    def weight(*shape: int, fan_in: int = 100) -> Value:
        return opset.literal(random.standard_normal(shape) / math.sqrt(fan_in), f32)

    def linear(x: Value, inputs: int, outputs: int) -> Value:
        return x @ weight(inputs, outputs, fan_in=inputs) + weight(outputs)

    def norm(x: Value) -> Value:
        centred = x - opset.mean(x, axes=(-1,))
        spread = opset.sqrt(opset.mean(centred * centred, axes=(-1,)) + 1e-5)
        return centred / spread * (1 + weight(_WIDTH)) + weight(_WIDTH)

    def attend(x: Value) -> Value:
        split, swap = (*x.shape[:2], _HEADS, _WIDTH // _HEADS), (0, 2, 1, 3)
        heads = (opset.reshape(linear(x, _WIDTH, _WIDTH), shape=split) for _ in "qkv")
        q, k, v = (opset.transpose(each, perm=swap) for each in heads)
        scores = q @ opset.swap_last(k) / math.sqrt(_WIDTH // _HEADS)
        mixed = opset.transpose(opset.softmax(scores, axes=(-1,)) @ v, perm=swap)
        return linear(opset.reshape(mixed, shape=x.shape), _WIDTH, _WIDTH)

    def feed_forward(x: Value) -> Value:
        h = linear(x, _WIDTH, 4 * _WIDTH)
        return linear(h * (opset.erf(h / math.sqrt(2)) + 1) * 0.5, 4 * _WIDTH, _WIDTH)

    def network(image: Value) -> Value:
        filters = weight(_WIDTH, 3, _PATCH, _PATCH, fan_in=3 * _PATCH**2)
        steps, none = (_PATCH, _PATCH), (0, 0)
        x = opset.conv(
            image, filters, strides=steps, dilations=(1, 1), before=none, after=none, groups=1
        )
        x = opset.swap_last(opset.reshape(x, shape=(*x.shape[:2], x.shape[2] * x.shape[3])))
        for _ in range(_LAYERS):
            x = x + attend(norm(x))
            x = x + feed_forward(norm(x))
        return linear(opset.squeeze(opset.mean(norm(x), axes=(1,)), [1]), _WIDTH, _CLASSES)

    shape = (Symbol("batch", hint=1), 3, Symbol("height", hint=224), Symbol("width", hint=224))
    return build_module({"image": TensorType(f32, shape)}, network, ["logits"])


def run_demo(threads: int | None) -> None:
    module, started = demo_module(), time.perf_counter()
    print(f"Compiling a {_LAYERS}-layer vision transformer, once, for any batch and image size.")
    model = load(module, threads)
    print(f"Compiled in {timing.format_time(time.perf_counter() - started)}.\n")
    print(f"{model.report()}\n")
    print(f"{'image':16}{'time':>9}{'':9}error against the NumPy reference")
    for shape in ((1, 3, 224, 224), (2, 3, 96, 160), (1, 3, 32, 32)):
        feeds = {"image": np.random.default_rng(1).standard_normal(shape, np.float32)}
        call = partial(model.run, feeds)
        measured = timing.alternate({"opweld": call}, rounds=2)["opweld"]
        error = difference([call()["logits"]], [interpret(module, feeds)["logits"]])
        print(f"{'x'.join(map(str, shape)):16}{measured}   {error:.1e} of the largest output")
        if not error <= _TOLERANCE:
            raise Error("the compiled model disagrees with the reference", Status.INTERNAL)
    print("\nAll results match. Try your own: opweld run MODEL.onnx")
