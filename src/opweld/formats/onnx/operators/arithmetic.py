"""Element-wise operators, activations and reductions."""

import math
from collections.abc import Callable
from functools import reduce

from opweld import opset
from opweld.dtypes import boolean, f64, i64, u8
from opweld.formats.common.size_operands import Integers, scalar, static
from opweld.formats.onnx.counterparts import COUNTERPARTS
from opweld.formats.onnx.table import Node, translates
from opweld.ir import Value, check, count_axis
from opweld.ir.sizes import product
from opweld.opset import activations, as_dtype, bitwise, known_scalar, libm, maximum, minimum
from opweld.opset.division import modulo
from opweld.opset.elementwise import clipped, is_nan, not_equal, sign, widened
from opweld.opset.indexing import positions
from opweld.opset.ordering import arg_extreme


def _in_floats(x: Value) -> Value:
    return as_dtype(x, x.dtype.computed if x.dtype.is_float else f64)


def _log_sum_exp(x: Value, axes: tuple[int, ...]) -> Value:
    wide = _in_floats(x)
    peak = clipped(opset.reduce_max(wide, axes=axes), *wide.dtype.limits)
    return opset.log(opset.reduce_sum(opset.exp(wide - peak), axes=axes)) + peak


_UNARY: dict[str, Callable[[Value], Value]] = {
    "BitwiseNot": bitwise.bit_not,
    "HardSwish": opset.hard_swish,
    "IsNaN": lambda x: is_nan(widened(x)),
    "Reciprocal": lambda x: 1 / x,
    "Sign": sign,
    "Softplus": activations.softplus,
    "Mish": activations.mish,
    **{name.capitalize(): libm.C_FUNCTIONS[name] for name in ("expm1", "log1p")},
}
_BINARY: dict[str, Callable[[Value, Value], Value]] = {
    "BitwiseAnd": bitwise.bit_and,
    "BitwiseOr": bitwise.bit_or,
    "BitwiseXor": bitwise.bit_xor,
    "Greater": lambda a, b: opset.less(b, a),
    "GreaterOrEqual": lambda a, b: opset.less_equal(b, a),
    "PRelu": opset.prelu,
    "Xor": not_equal,
}
_VARIADIC: dict[str, Callable[[Value, Value], Value]] = {
    "Max": maximum,
    "Min": minimum,
    "Sum": opset.add,
}
_REDUCTIONS: dict[str, Callable[..., Value]] = {
    "ReduceL1": lambda x, axes: opset.reduce_sum(opset.absolute(x), axes=axes),
    "ReduceL2": lambda x, axes: opset.sqrt(
        opset.reduce_sum(_in_floats(x) * _in_floats(x), axes=axes)
    ),
    "ReduceLogSum": lambda x, axes: opset.log(opset.reduce_sum(_in_floats(x), axes=axes)),
    "ReduceLogSumExp": _log_sum_exp,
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
for _definition, _name in COUNTERPARTS.items():
    translates(_name)(_definition)


@translates("Mean")
def average(first: Value, *others: Value) -> Value:
    return reduce(opset.add, others, first) / (1 + len(others))


@translates("Pow")
def power(base: Value, exponent: Value) -> Value:
    if base.dtype.is_float:
        alike = exponent.dtype is base.dtype or known_scalar(exponent) in range(-8, 9)
        dtype = base.dtype if alike else f64  # which keeps a long exponent's parity
        return as_dtype(opset.power(as_dtype(base, dtype), as_dtype(exponent, dtype)), base.dtype)
    times = known_scalar(exponent)
    if times in range(1, 9) and exponent.rank <= base.rank:
        return reduce(opset.mul, [base] * int(times or 0))
    if exponent.dtype.is_float:
        return as_dtype(opset.power(as_dtype(base, f64), as_dtype(exponent, f64)), base.dtype)
    return as_dtype(libm.integer_power(as_dtype(base, i64), as_dtype(exponent, i64)), base.dtype)


@translates("Mod")
def remainder(a: Value, b: Value, *, fmod: int = 0) -> Value:
    return libm.fmod(a, b) if fmod else modulo(a, b)


@translates("BitShift")
def shift(x: Value, places: Value, *, direction: str) -> Value:
    check(direction in ("LEFT", "RIGHT"), f"there is no direction {direction!r}")
    return (bitwise.shift_left if direction == "LEFT" else bitwise.shift_right)(x, places)


@translates("IsInf")
def is_infinite(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    low, high = (
        -math.inf if detect_negative else math.nan,
        math.inf if detect_positive else math.nan,
    )
    return opset.logical_or(opset.equal(widened(x), low), opset.equal(widened(x), high))


@translates("Clip")
def clip(x: Value, min: Value | float | None = None, max: Value | float | None = None) -> Value:
    return clipped(x, *(scalar(each) if isinstance(each, Value) else each for each in (min, max)))


@translates("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return activations.leaky_relu(x, alpha)


@translates("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return opset.hard_sigmoid(x, slope=alpha, offset=beta)


@translates("Swish")
def swish(x: Value, *, alpha: float = 1) -> Value:
    return activations.swish(x, alpha)


@translates("Gelu")
def gelu(x: Value, *, approximate: str = "none") -> Value:
    check(approximate in ("none", "tanh"), f"there is no approximation {approximate!r}")
    return opset.gelu(x, approximate=approximate == "tanh")


def softmax_axes(x: Value, axis: int | None, version: int) -> tuple[int, ...]:
    if version >= 13:
        return (-1 if axis is None else axis,)
    # Before opset 13, the input is flattened into a matrix at the axis.
    return tuple(range(count_axis(1 if axis is None else axis, x.rank), x.rank))


@translates("Softmax")
def softmax(x: Value, *, axis: int | None = None, node: Node) -> Value:
    return opset.softmax(x, axes=softmax_axes(x, axis, node.opset))


@translates("LogSoftmax")
def log_softmax(x: Value, *, axis: int | None = None, node: Node) -> Value:
    return opset.log_softmax(x, axes=softmax_axes(x, axis, node.opset))


@translates("Hardmax")
def hardmax(x: Value, *, axis: int | None = None, node: Node) -> Value:
    first, *_, last = 2 * [count_axis(each, x.rank) for each in softmax_axes(x, axis, node.opset)]
    shape = (*x.shape[:first], product(x.shape[first : last + 1]), *x.shape[last + 1 :])
    place = arg_extreme(opset.reshape(x, shape=shape), axis=first, largest=True)
    return opset.reshape(
        as_dtype(opset.equal(positions(shape, first), place), x.dtype), shape=x.shape
    )
