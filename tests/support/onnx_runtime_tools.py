"""Small models of the usual kinds, and ONNX Runtime's tools that rewrite them."""

import shutil
from functools import partial

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.tools.symbolic_shape_infer import SymbolicShapeInference
from onnxruntime.transformers.optimizer import optimize_model

from tests.support.harness import onnx_model

LEVELS = onnxruntime.GraphOptimizationLevel


def _model(graph, constants=None, **shapes):
    random = np.random.default_rng(0)
    weights = {name: random.standard_normal(n, np.float32) / 3 for name, n in shapes.items()}
    return onnx_model(graph, 21, **weights, **constants or {})


def cnn():
    graph = """(float[n,3,8,8] x) => (float[n,10] y) {
        a = Conv<pads=[1,1,1,1]>(x, w1, b1)  b = HardSwish(a)
        c = Conv<pads=[1,1,1,1], group=8>(b, w2)  d = LeakyRelu<alpha=0.2>(c)
        e = GlobalAveragePool(d)  f = Sigmoid(e)  g = Mul(d, f)  h = Add(g, b)
        positive = Greater(side, zero)  i = Where(positive, h, d)
        j = MaxPool<kernel_shape=[2,2], strides=[2,2]>(i)
        k = AveragePool<kernel_shape=[2,2], strides=[2,2]>(h)
        l = Concat<axis=1>(j, k)  m = Flatten(l)
        o = Gemm<transB=1, alpha=0.25>(m, w3, b3)  p = Relu(o)  q = MatMul(p, w4)  y = Softmax(q)
    }"""
    shapes = {"w1": (8, 3, 3, 3), "b1": 8, "w2": (8, 1, 3, 3), "side": (8, 8), "w3": (32, 256)}
    model = _model(graph, {"zero": np.float32(0)}, **shapes, b3=32, w4=(32, 10))
    return model, lambda random: {"x": random.standard_normal((16, 3, 8, 8), np.float32)}


def _tokens(random, dtype=np.int64):
    return {"ids": random.integers(0, 20, (4, 6)).astype(dtype)}


def encoder():
    """With its embedding and attention fused already, as the transformer optimiser leaves them."""
    graph = """(int32[b,n] ids, int32[b,n] mask) => (float[b,n,32] y) {
        x, ends = com.microsoft.EmbedLayerNormalization(ids, mask, words, places, kinds, g, c, mask)
        a = com.microsoft.Attention<num_heads=2>(x, qkv, qkv_bias, ends)
        p = MatMul(a, w1)  q = Add(p, c)  r = Add(q, x)  h = LayerNormalization(r, g, c)
        i = MatMul(h, w2)  j = Add(i, b2)
        k = Div(j, root)  l = Erf(k)  m = Add(l, one)  o = Mul(j, m)  s = Mul(o, half)
        t = MatMul(s, w3)  u = Add(t, h)  y = LayerNormalization(u, g, c)
    }"""
    numbers = {"root": np.float32(2**0.5), "one": np.float32(1), "half": np.float32(0.5)}
    tables = {"words": (20, 32), "places": (8, 32), "kinds": (2, 32), "g": 32, "c": 32}
    layers = {"qkv": (32, 96), "qkv_bias": 96, "w1": (32, 32), "w2": (32, 48), "b2": 48}
    mask = (np.arange(6) < [[6], [3], [5], [1]]).astype(np.int32)
    model = _model(graph, numbers, **tables, **layers, w3=(48, 32))
    model = SymbolicShapeInference.infer_shapes(model)  # which the static quantiser needs
    return model, lambda random: _tokens(random, np.int32) | {"mask": mask}


def decoder():
    graph = """(int64[b,6] ids) => (float[b,6,20] y) {
        x = Gather(words, ids)
        x2 = Pow(x, two)  mean = ReduceMean(x2, last)  safe = Add(mean, tiny)  rms = Sqrt(safe)
        unit = Div(x, rms)  h = Mul(unit, g)
        q = MatMul(h, wq)  k = MatMul(h, wk)  kt = Transpose<perm=[0,2,1]>(k)
        s = MatMul(q, kt)  scaled = Mul(s, eighth)  masked = Add(scaled, causal)
        p = Softmax(masked)  a = MatMul(p, h)  r = Add(a, x)
        gate = MatMul(r, w1)  open = Sigmoid(gate)  silu = Mul(gate, open)
        up = MatMul(r, w2)  m = Mul(silu, up)  y = MatMul(m, w3)
    }"""
    numbers = {"two": np.float32(2), "tiny": np.float32(1e-6), "eighth": np.float32(1 / 8)}
    numbers |= {"last": [-1], "causal": np.triu(np.full((6, 6), -9, np.float32), 1)}
    shapes = dict.fromkeys(("wq", "wk", "w1", "w2"), (32, 32))
    return _model(graph, numbers, words=(20, 32), g=32, w3=(32, 20), **shapes), _tokens


def lstm():
    graph = """(int64[n,b] ids) => (float[n,2,b,5] y) {
        x = Gather(words, ids)
        h = LSTM<hidden_size=16, direction="bidirectional">(x, w, r, bias)
        a = MatMul(h, out)  y = Add(a, c)
    }"""
    shapes = {"words": (20, 32), "w": (2, 64, 32), "r": (2, 64, 16), "bias": (2, 128)}
    return _model(graph, **shapes, out=(16, 5), c=5), _tokens


MODELS = {make.__name__: make for make in (cnn, encoder, decoder, lstm)}


class Samples(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.left = (feeds(np.random.default_rng(seed)) for seed in range(4))

    def get_next(self):
        return next(self.left, None)


def session(path, level=LEVELS.ORT_DISABLE_ALL, saved=""):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.optimized_model_filepath = level, str(saved)
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(str(path), options)


# Without reduce_range, ONNX Runtime's own products of bytes saturate on AVX2.
def _dynamic(source, target, _, **options):
    extra = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization.quantize_dynamic(source, target, reduce_range=True, extra_options=extra, **options)


def _static(source, target, feeds, extra=None, **options):
    extra = {"ForceQuantizeNoInputCheck": True, **(extra or {})}
    quantization.quantize_static(
        source, target, Samples(feeds), reduce_range=True, extra_options=extra, **options
    )


def _weights_only(quantiser, source, target, _, **options):
    quantiser = quantiser(onnx.load(source), block_size=16, **options)
    quantiser.process()
    quantiser.model.save_model_to_file(str(target))


def _transformer(source, target, _, **options):
    optimize_model(str(source), opt_level=0, **options).save_model_to_file(str(target))


_OPERATORS = partial(_static, quant_format=QuantFormat.QOperator)
_FEW_BITS = partial(_weights_only, MatMulNBitsQuantizer, op_types_to_quantize=("MatMul", "Gather"))
_UNSIGNED = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8}
TOOLS = {
    "float": lambda source, target, _: shutil.copy(source, target),
    "transformer": _transformer,
    "dynamic": _dynamic,
    "dynamic-channels": partial(_dynamic, per_channel=True),
    "dynamic-unsigned": partial(_dynamic, weight_type=QuantType.QUInt8),
    "pairs": _static,
    "pairs-channels": partial(_static, per_channel=True, activation_type=QuantType.QUInt8),
    "pairs-unsigned": partial(_static, **_UNSIGNED),
    "pairs-16-bits": partial(
        _static, activation_type=QuantType.QUInt16, extra={"UseQDQContribOps": True}
    ),
    "pairs-4-bits": partial(_static, weight_type=QuantType.QInt4, per_channel=True),
    "operators": _OPERATORS,
    "operators-channels": partial(_OPERATORS, per_channel=True, activation_type=QuantType.QUInt8),
    "operators-unsigned": partial(_OPERATORS, **_UNSIGNED),
    "4-bits": _FEW_BITS,
    "4-bits-symmetric": partial(_FEW_BITS, is_symmetric=True),
    "4-bits-by-rows": partial(_FEW_BITS, quant_axes=(("MatMul", 0), ("Gather", 0))),
    "4-bits-pairs": partial(_FEW_BITS, quant_format=QuantFormat.QDQ, op_types_to_quantize=None),
    "8-bits": partial(_FEW_BITS, bits=8, op_types_to_quantize=None),
    "2-bits": partial(_FEW_BITS, bits=2, op_types_to_quantize=None),
    "nf4": partial(_weights_only, MatMulBnb4Quantizer, quant_type=1),
}
