"""Element-wise operators, casts, quantisation and random numbers."""

import numpy as np
from onnx import TensorProto

from benchmarks.sweep.case import integers, mask, node, normal, uniform, weight

TOKENS, IMAGE = "1x128x3072", "1x64x112x112"

_ANY = """Abs Asinh Atan Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish IsInf IsNaN
LeakyRelu Mish Neg Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Tan Tanh
ThresholdedRelu"""
_DOMAINS = {
    **dict.fromkeys(("Acos", "Asin", "Atanh"), (-0.99, 0.99)),
    **dict.fromkeys(("Acosh", "Log", "Reciprocal", "Sqrt"), (1, 100)),
}
_BYTES, _WORDS = integers(IMAGE, 0, 256, "uint8"), integers(TOKENS, 1, 1 << 20, "int32")
_LONGS, _HALVES = integers(TOKENS, 1, 1 << 40), normal(TOKENS, "float16")

CASES = [
    *(node(name, TOKENS) for name in _ANY.split()),
    *(node(name, uniform(TOKENS, *domain)) for name, domain in _DOMAINS.items()),
    *(node(name, normal(TOKENS, "float64")) for name in ("Exp", "Sin", "Cos", "Tanh", "Sigmoid")),
    *(node(name, uniform(TOKENS, 1, 100, "float64")) for name in ("Log", "Sqrt")),
    *(node(name, _HALVES) for name in ("Tanh", "Gelu", "Relu")),
    *(node(name, uniform(TOKENS, -0.9, 3), opset=29) for name in ("Expm1", "Log1p")),
    node("Sin", uniform("1x2048?x128", 0, 2048)),
    node("Relu", "8?x64x112?x112?"),
    node("Sigmoid", "1?x1000"),
    node("Gelu", "1?x128?x3072", approximate="tanh"),
    node("Swish", IMAGE, opset=24),
    *(node(name, TOKENS, TOKENS) for name in ("Add", "Sub", "Mul", "Div", "Max", "Min")),
    *(node(name, TOKENS, TOKENS, TOKENS) for name in ("Sum", "Mean")),
    *(
        node(name, TOKENS, TOKENS)
        for name in ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
    ),
    node("Add", "1?x128?x3072", weight("3072")),
    node("Add", "1?x12x256?x256?", "1?x1x1x256?"),
    node("Add", _HALVES, _HALVES),
    node("Add", _LONGS, _LONGS),
    node("Add", _BYTES, _BYTES),
    node("Mul", "1?x64x112?x112?", weight("64x1x1")),
    node("Mul", "1x960x7x7", "1x960x1x1"),
    node("Mul", "100000?x4", "100000?x1"),
    node("Sub", "1x480?x640?x3", weight("3")),
    node("Sub", "512?x1x3", "1x512?x3"),
    node("Sub", "1000x1", "1x1000"),
    node("Div", IMAGE, 255.0),
    node("Div", _WORDS, _WORDS),
    node("Div", _LONGS, 80),
    node("Mod", _LONGS, 80),
    node("Mod", _WORDS, _WORDS),
    node("Mod", uniform(TOKENS, 0, 100), 6.25, fmod=1),
    node("Pow", TOKENS, 2.0),
    node("Pow", TOKENS, 3.0),
    node("Pow", uniform(TOKENS, 0, 1), 2.2),
    node("Pow", uniform(TOKENS, 0.1, 10), TOKENS),
    node("Pow", integers(TOKENS, 0, 1000), 2),
    node("PRelu", IMAGE, weight("64x1x1")),
    node("Clip", IMAGE, 0.0, 6.0),
    node("Clip", _LONGS, 0, 511),
    *(node(name, mask(IMAGE), mask(IMAGE)) for name in ("And", "Or", "Xor")),
    node("Not", mask(IMAGE)),
    node("Equal", _LONGS, 0),
    *(node(name, _WORDS, _WORDS) for name in ("BitwiseAnd", "BitwiseOr", "BitwiseXor")),
    node("BitwiseNot", _WORDS),
    node("BitShift", _BYTES, np.uint8(4), direction="RIGHT"),
    node("BitCast", TOKENS, to=TensorProto.INT32, opset=26),
    node("Where", mask(TOKENS), TOKENS, TOKENS),
    node("Where", mask("1x1x256?x256?"), "1x12x256?x256?", -1e9),
    node("Cast", _BYTES, to=TensorProto.FLOAT),
    node("Cast", uniform(IMAGE, 0, 255), to=TensorProto.UINT8),
    node("Cast", TOKENS, to=TensorProto.FLOAT16),
    node("Cast", _HALVES, to=TensorProto.FLOAT),
    node("Cast", _LONGS, to=TensorProto.FLOAT),
    node("Cast", uniform(TOKENS, 0, 1000), to=TensorProto.INT64),
    node("Cast", mask(IMAGE), to=TensorProto.FLOAT),
    node("CastLike", TOKENS, np.float64(0)),
    node("Dropout", TOKENS),
    node("QuantizeLinear", IMAGE, 0.05, np.uint8(128)),
    node(
        "QuantizeLinear",
        IMAGE,
        weight(uniform("64", 0.03, 0.1)),
        weight(integers("64", -3, 3, "int8")),
    ),
    node("DequantizeLinear", _BYTES, 0.05, np.uint8(128)),
    node(
        "DequantizeLinear",
        integers("768x3072", -127, 128, "int8"),
        weight(uniform("3072", 0.03, 0.1)),
    ),
    node("DynamicQuantizeLinear", "1?x128?x3072", outputs=3),
    node(
        "DequantizePacked",
        integers(str(768 * 24 * 34), 0, 60, "uint8"),
        format="gguf:q8_0",
        shape=[768, 768],
        opset=29,
    ),
    node("RandomNormal", shape=[1, 4, 256, 256]),
    node("RandomUniform", shape=[1, 4, 256, 256]),
    node("RandomNormalLike", "1x192x2000?"),
    node("RandomUniformLike", TOKENS),
    node("Bernoulli", uniform(TOKENS, 0, 1)),
    node("Multinomial", "8x32000"),
    node("Multinomial", "64x1000", sample_size=100),
]
