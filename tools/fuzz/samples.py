"""The small models that are mutated, with inputs that suit them."""

import re
from typing import NamedTuple

import numpy as np
import onnx
import onnx.parser

_FUNCTIONS = """
<domain: "local", opset_import: ["" : 21, "local" : 1]>
Twice <slope> (x) => (y) { z = local.Leaky<a: float = @slope>(x) y = local.Leaky<a=0.5>(z) }
<domain: "local", opset_import: ["" : 21]>
Leaky <a> (x) => (y) { y = LeakyRelu<alpha: float = @a>(x) }
"""
_SIZES = {"n": 2, "m": 5, "k": 6}

# Inputs, nodes, and perhaps an opset. Each `y` is an output. `float[2,3]` in a node stands for
# random weights, and `{1,2}` for a constant: a vector of int64, unless a dtype precedes it.
_MODELS = {
    "dense": ("float[n,4] x", "h = Gemm<transB=1>(x, float[3,4], float[3]) y = Softmax<axis=1>(h)"),
    "matmul": ("float[n,m,4] x, float[4,k] w", "h = MatMul(x, w) y = Relu(h)"),
    "conv": (
        "float[n,2,m,k] x",
        "c = Conv<pads=[1,1,1,1], strides=[2,1], group=1>(x, float[3,2,3,3], float[3])"
        " y = BatchNormalization(c, float[3], float[3], float[3], float[3])",
    ),
    "depthwise": ("float[1,3,m,6] x", "y = Conv<group=3, dilations=[1,2]>(x, float[3,1,2,2])"),
    "transposed": (
        "float[1,2,m] x",
        "y = ConvTranspose<strides=[2], output_padding=[1], pads=[1,0]>(x, float[2,2,3])",
    ),
    "pools": (
        "float[1,2,m,6] x",
        "p, y1 = MaxPool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(x)"
        ' y = AveragePool<kernel_shape=[2,1], auto_pad="SAME_UPPER">(p)',
    ),
    "unpool": (
        "float[1,1,2] x, int64[1,1,2] i",
        "u = MaxUnpool<kernel_shape=[2], strides=[2]>(x, i) y = LpPool<kernel_shape=[2], p=2>(u)",
    ),
    "reshape": (
        "float[1,1] x, int64[2] s",
        "a = Abs(s) y = Expand(x, s) t = Tile(x, a) y1 = Reshape(t, s)",
    ),
    "shapes": (
        "float[n,m,6] x",
        "s = Shape<end=2>(x) t = Concat<axis=0>(s, {3,-1}) r = Reshape(x, t)"
        " y = Transpose<perm=[0,2,1,3]>(r) y1 = Flatten<axis=2>(r)",
    ),
    "slice": (
        "float[m,k] x, int64[1] a, int64[1] b",
        "y = Slice(x, a, b, {1}, {-2}) y1, y2 = Split<axis=1>(x, {2,4})",
    ),
    "pad": ("float[n,m] x, int64[4] p", 'y = Pad<mode="reflect">(x, p) y1 = Pad(x, {0,1,2,-1})'),
    "axes": (
        "float[n,1,3] x",
        "s = Squeeze(x, {1}) u = Unsqueeze(s, {0,-1}) y = ReduceMean<keepdims=0>(u, {1})",
    ),
    "unranked": ("float[] x, int64[1] a", "y = ReduceSum(x, a)"),
    "filled": (
        "int64[2] s, int64 a",
        "c = ConstantOfShape<value=float[1] {2}>(s) y = Trilu<upper=0>(c, a)"
        " y1 = Range(a, int64{9}, int64{2})",
    ),
    "gather": (
        "float[m,3] x, int64[n] i",
        "y = Gather<axis=0>(x, i) y1 = OneHot<axis=-1>(i, int64{4}, float[2])",
    ),
    "scatter": (
        "float[4,3] x, int64[2,1] i",
        'y = ScatterND<reduction="add">(x, i, float[2,3]) y1 = GatherND<batch_dims=0>(x, i)'
        " y2 = GatherElements<axis=1>(x, i)",
    ),
    "select": (
        "float[m] x",
        "b = Greater(x, float{0.5}) y = NonZero(b) y1 = Compress<axis=0>(x, b)",
    ),
    "order": (
        "float[n,m] x, int64[1] count",
        "y, y1 = TopK<axis=-1>(x, count) y2 = ArgMax<axis=1>(x) y3 = CumSum(x, int64{1})",
    ),
    "integers": (
        "int64[m] a, int32[m] b",
        "c = Cast<to=7>(b) d = Div(a, c) e = Mod<fmod=0>(d, {3}) y = Pow(e, {2})",
    ),
    "half": ("float16[n,3] x", "e = Exp(x) c = Cast<to=1>(e) y = Clip(c, float{0}, float{2})"),
    "norms": (
        "float[n,4,3] x",
        "a = LayerNormalization<axis=-1>(x, float[3], float[3]) y = LRN<size=3>(a)",
    ),
    "groups": ("float[1,4,m] x", "y = GroupNormalization<num_groups=2>(x, float[4], float[4])"),
    "resize": (
        "float[1,1,m,3] x",
        'y = Resize<mode="linear">(x, , float{1,1,2,1.5}) y1 = Resize(x, , , {1,1,3,4})',
    ),
    "sample": ("float[1,1,3,3] x", 'y = GridSample<mode="nearest">(x, float[1,2,2,2])'),
    "blocks": ("float[1,4,2,2] x", 'y = DepthToSpace<blocksize=2, mode="CRD">(x)'),
    "columns": ("float[1,2,3] x", "y = Col2Im<strides=[1]>(x, {4}, {2})"),
    "einsum": ("float[n,3,3] x", 'y = Einsum<equation="bii,ij->bj">(x, float[3,2])'),
    "signal": ("float[1,8,1] x", "y = STFT<onesided=1>(x, int64{2}, float[4])"),
    "recurrent": (
        "float[m,1,3] x, int32[1] l",
        "y, y1 = GRU<hidden_size=2, layout=0>(x, float[1,6,3], float[1,6,2], float[1,12], l)",
    ),
    "quantised": (
        "float[n,4] x",
        "q = QuantizeLinear(x, float{0.1}, uint8{3}) y = MatMulInteger(q, int8[4,3], uint8{3})"
        " y1 = DequantizeLinear<axis=1>(q, float[4], uint8[4])",
    ),
    "few bits": (
        "float[n,16] x",
        "y = com.microsoft.MatMulNBits<K=16, N=2, bits=4, block_size=16>"
        "(x, uint8[2,1,8], float[2])",
    ),
    "attention": (
        "float[1,m,4] x",
        "y = com.microsoft.MultiHeadAttention<num_heads=2>(x, x, x, float[12])",
    ),
    "rotary": (
        "float[1,2,4] x, int64[1,2] p",
        "y = com.microsoft.RotaryEmbedding<interleaved=1>(x, p, float[4,2], float[4,2])",
    ),
    "random": ("float[n] x", "r = RandomUniform<shape=[2], seed=1.0>() y = Add(x, r)"),
    "branch": (
        "bool c, float[m] x",
        """y = If(c) <then_branch = t () => (float p) { p = Concat<axis=0>(x, x) },
                      else_branch = e () => (float q) { q = Neg(x) }>""",
    ),
    "loop": (
        "int64 trips, float[2] x",
        """y, y1 = Loop<body = b (int64 i, bool c, float[2] s) => (bool d, float[2] t, float[2] u) {
            t = Add(s, x) u = Neg(t) d = Less(i, int64{5})
        }>(trips, , x)""",
    ),
    "scan": (
        "float[m,2] x",
        """y, y1 = Scan<num_scan_inputs=1, body = b (float[2] s, float[2] r) => (t, u) {
            t = Add(s, r) u = Identity(s)
        }>(float[2], x)""",
    ),
    "sequence": (
        "float[4,m] x, int64 p",
        "s = SplitToSequence<axis=0>(x, int64{2}) y = SequenceAt(s, p)"
        " y1 = ConcatFromSequence<axis=1>(s)",
    ),
    "containers": (
        "seq(float[m]) s, optional(float[m]) o",
        "t = OptionalGetElement(o) y = SequenceInsert(s, t)",
    ),
    "functions": ("float[m] x", "h = local.Twice<slope=0.25>(x) y = Celu<alpha=2.0>(h)"),
    "old": (
        "float[1,1,m,3] x",
        "s = Slice<starts=[1], ends=[-1], axes=[2]>(x) y = Upsample<scales=[1.0,1.0,2.0,2.0]>(s)",
        8,
    ),
}
_DTYPE = r"(float|u?int\d+)"


class Sample(NamedTuple):
    name: str
    model: onnx.ModelProto
    feeds: dict


def _random(dtype, shape, random):
    """Integers are 1 or 2, which suit as indices, counts and divisors."""
    if np.dtype(dtype).kind == "f":
        return np.asarray(random.random(shape)).astype(dtype)
    return np.asarray(random.integers(1, 3, shape)).astype(dtype)


def _feed(type, random):
    if type.HasField("sequence_type"):
        return [_feed(type.sequence_type.elem_type, random) for _ in range(2)]
    tensor = (type.optional_type.elem_type if type.HasField("optional_type") else type).tensor_type
    shape = [_SIZES.get(size.dim_param, size.dim_value) for size in tensor.shape.dim]
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    return _random(dtype, shape if tensor.HasField("shape") else [2, 3, 2], random)


def _sample(name, inputs, nodes, opset=21):
    random, weights = np.random.default_rng(0), []

    def stored(found):
        named, shape, typed, numbers = found.groups()
        dtype = (named or typed or "int64").replace("float", "float32")
        if named:
            array = _random(dtype, list(map(int, shape.split(","))), random)
        else:
            array = np.array(numbers.split(","), float).astype(dtype)
            array = array[0] if typed and len(array) == 1 else array
        weights.append(onnx.numpy_helper.from_array(np.asarray(array), f"w{len(weights)}"))
        return weights[-1].name

    operand = rf"(?:{_DTYPE}\[([\d,]+)\]|{_DTYPE}?\{{([-\d.,]+)\}})(?=[,)])"
    outputs = ", ".join(sorted(set(re.findall(r"\by\d?\b", nodes))))
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1, "local" : 1]>'
        f"g ({inputs}) => ({outputs}) {{ {re.sub(operand, stored, nodes)} }}"
        + _FUNCTIONS
        * ("local." in nodes)
    )
    model.graph.initializer.extend(weights)
    return Sample(name, model, {x.name: _feed(x.type, random) for x in model.graph.input})


def own_samples():
    return [_sample(name, *parts) for name, parts in _MODELS.items()]


def node_test_samples():
    """ONNX's node tests that are small. They reach every operator."""
    from tools.onnx_nodes import as_array, cases

    return [
        Sample(
            name, case.model, dict(zip(names, as_array(list(case.data_sets[0][0])), strict=False))
        )
        for name, case in sorted(cases().items())
        if not re.search("_expanded|string|strnorm|regex|onnx_ml", name)
        and case.model.ByteSize() < 4096
        for names in [[x.name for x in case.model.graph.input]]
    ]
