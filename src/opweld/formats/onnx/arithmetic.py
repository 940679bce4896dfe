"""Element-wise operators, activations and reductions."""

from collections.abc import Callable
from functools import reduce

from opweld import opset
from opweld.dtypes import boolean, f64, u8
from opweld.errors import Unsupported
from opweld.formats.onnx.tensors import dtype_of
from opweld.formats.onnx.translation import Integers, Node, static, translates
from opweld.ir import Value, count_axis
from opweld.opset import as_dtype, known_scalar, maximum, minimum, where

_UNARY: dict[str, Callable[[Value], Value]] = {
    "Abs": opset.absolute,
    "Ceil": opset.ceil,
    "Cos": opset.cos,
    "Erf": opset.erf,
    "Exp": opset.exp,
    "Floor": opset.floor,
    "HardSwish": opset.hard_swish,
    "Identity": lambda x: x,
    "Log": opset.log,
    "Neg": opset.neg,
    "Not": opset.logical_not,
    "Reciprocal": lambda x: 1 / x,
    "Relu": opset.relu,
    "Sigmoid": opset.sigmoid,
    "Sin": opset.sin,
    "Sqrt": opset.sqrt,
    "Tanh": opset.tanh,
}
_BINARY: dict[str, Callable[[Value, Value], Value]] = {
    "Add": opset.add,
    "And": opset.logical_and,
    "Div": opset.div,
    "Equal": opset.equal,
    "Greater": lambda a, b: opset.less(b, a),
    "GreaterOrEqual": lambda a, b: opset.less_equal(b, a),
    "Less": opset.less,
    "LessOrEqual": opset.less_equal,
    "Mul": opset.mul,
    "Or": opset.logical_or,
    "PRelu": opset.prelu,
    "Sub": opset.sub,
    "Xor": lambda a, b: opset.logical_not(opset.equal(a, b)),
}
_VARIADIC: dict[str, Callable[[Value, Value], Value]] = {
    "Max": maximum,
    "Min": minimum,
    "Sum": opset.add,
}
_REDUCTIONS: dict[str, Callable[..., Value]] = {
    "ReduceL1": lambda x, axes: opset.reduce_sum(opset.absolute(x), axes=axes),
    "ReduceL2": lambda x, axes: opset.sqrt(opset.reduce_sum(x * x, axes=axes)),
    "ReduceMax": opset.reduce_max,
    "ReduceMean": opset.mean,
    "ReduceMin": opset.reduce_min,
    "ReduceProd": opset.reduce_prod,
    "ReduceSum": opset.reduce_sum,
    "ReduceSumSquare": lambda x, axes: opset.reduce_sum(x * x, axes=axes),
}


def _reduction(function: Callable[..., Value]) -> Callable[..., Value]:
    def translate(
        x: Value, axes: Integers | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Value:
        named = {count_axis(axis, x.rank) for axis in static(axes or (), "the axes")}
        chosen = tuple(named if named or noop_with_empty_axes else range(x.rank))
        result = as_dtype(
            function(as_dtype(x, u8) if x.dtype is boolean else x, axes=chosen), x.dtype
        )
        return result if keepdims else opset.squeeze(result, chosen)

    return translate


# Each wrapper is there for its signature, against which a node's inputs are checked.
_FAMILIES: list[tuple[dict[str, Callable[..., Value]], Callable[..., Callable[..., Value]]]] = [
    (_UNARY, lambda function: lambda x: function(x)),
    (_BINARY, lambda function: lambda a, b: function(a, b)),
    (_VARIADIC, lambda function: lambda first, *others: reduce(function, others, first)),
    (_REDUCTIONS, _reduction),
]
for _family, _wrap in _FAMILIES:
    for _name, _function in _family.items():
        translates(_name)(_wrap(_function))


@translates("Mean")
def average(first: Value, *others: Value) -> Value:
    return reduce(opset.add, others, first) / (1 + len(others))


@translates("Where")
def choose(condition: Value, a: Value, b: Value) -> Value:
    return where(condition, a, b)


@translates("Pow")
def power(base: Value, exponent: Value) -> Value:
    if base.dtype.is_float:
        alike = exponent.dtype is base.dtype or known_scalar(exponent) in range(-8, 9)
        dtype = base.dtype if alike else f64  # which keeps a long exponent's parity
        return as_dtype(opset.power(as_dtype(base, dtype), as_dtype(exponent, dtype)), base.dtype)
    times = known_scalar(exponent)
    if times not in range(1, 9) or exponent.rank > base.rank:
        raise Unsupported("an integer base needs a constant exponent from 1 to 8")
    return reduce(opset.mul, [base] * int(times or 0))


@translates("Cast")
def cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    """`saturate` and `round_mode` are only for 8-bit floats."""
    return as_dtype(x, dtype_of(to))


@translates("CastLike")
def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return as_dtype(x, like.dtype)


@translates("Clip")
def clip(x: Value, min: Value | float | None = None, max: Value | float | None = None) -> Value:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


@translates("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return opset.prelu(x, opset.literal(alpha, x.dtype))


@translates("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return opset.hard_sigmoid(x, slope=alpha, offset=beta)


@translates("Swish")
def swish(x: Value, *, alpha: float = 1) -> Value:
    return opset.silu(x) if alpha == 1 else x * opset.sigmoid(x * alpha)


@translates("Gelu")
def gelu(x: Value, *, approximate: str = "none") -> Value:
    return opset.gelu(x, approximate=approximate == "tanh")


def _softmax_axes(x: Value, axis: int | None, node: Node) -> tuple[int, ...]:
    if node.opset >= 13:
        return (-1 if axis is None else axis,)
    # Before opset 13, the input is flattened into a matrix at the axis.
    return tuple(range(count_axis(1 if axis is None else axis, x.rank), x.rank))


@translates("Softmax")
def softmax(x: Value, *, axis: int | None = None, node: Node) -> Value:
    return opset.softmax(x, axes=_softmax_axes(x, axis, node))


@translates("LogSoftmax")
def log_softmax(x: Value, *, axis: int | None = None, node: Node) -> Value:
    return opset.log_softmax(x, axes=_softmax_axes(x, axis, node))
