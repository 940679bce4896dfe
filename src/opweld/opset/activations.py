"""Activation functions, and softmax."""

import math

from opweld.dtypes import FLOATS
from opweld.ir import Trait, Value, composite
from opweld.ir.composite import composite_with
from opweld.opset.elementwise import (
    absolute,
    as_dtype,
    common_dtype,
    equal,
    erf,
    exp,
    less,
    log,
    maximum,
    minimum,
    tanh,
    where,
    widened,
)
from opweld.opset.libm import C_FUNCTIONS
from opweld.opset.reductions import reduce_max, reduce_sum
from opweld.opset.sources import literal


@composite_with(Trait.ELEMENTWISE)
def relu(x: Value) -> Value:
    return maximum(x, 0)


@composite_with(Trait.ELEMENTWISE)
def prelu(x: Value, slope: Value) -> Value:
    return where(less(x, 0), x * slope, x)


@composite_with(Trait.ELEMENTWISE)
def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


@composite_with(Trait.ELEMENTWISE)
def silu(x: Value) -> Value:
    return x / (1 + exp(-x))


@composite_with(Trait.ELEMENTWISE)
def hard_sigmoid(x: Value, *, slope: float, offset: float) -> Value:
    common_dtype(x, among=FLOATS)
    return minimum(maximum(x * slope + offset, 0), 1)


@composite_with(Trait.ELEMENTWISE)
def hard_swish(x: Value) -> Value:
    return x * hard_sigmoid(x, slope=1 / 6, offset=0.5)


@composite_with(Trait.ELEMENTWISE)
def gelu(x: Value, *, approximate: bool = False) -> Value:
    if approximate:
        return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))
    return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))


@composite
def softmax(x: Value, *, axes: tuple[int, ...]) -> Value:
    wide = widened(x)
    weights = exp(wide - reduce_max(wide, axes=axes))
    return as_dtype(weights * (1 / reduce_sum(weights, axes=axes)), x.dtype)


def log_of_one_plus(x: Value) -> Value:
    """A vectorised log1p for finite `x`. The quotient corrects the rounding of 1 + x."""
    whole = 1 + x
    return where(equal(whole, 1), x, log(whole) * (x / (whole - 1)))


@composite
def log_softmax(x: Value, *, axes: tuple[int, ...]) -> Value:
    shifted = x - reduce_max(x, axes=axes)
    # The largest term is 1. It stays out of the sum, or the least likely ones would vanish in it.
    is_peak = equal(shifted, 0)
    others = reduce_sum(where(is_peak, shifted, exp(shifted)), axes=axes)
    return shifted - log_of_one_plus(
        others + (reduce_sum(as_dtype(is_peak, x.dtype), axes=axes) - 1)
    )


def softplus(x: Value, *, beta: float = 1, threshold: float | None = None) -> Value:
    """log(1 + exp(beta * x)) / beta, or `x` itself where `beta * x` is over the threshold."""
    steep = x if beta == 1 else x * beta
    y = relu(steep) + log_of_one_plus(exp(-absolute(steep)))  # exp(x) overflows from 89 on
    y = y if beta == 1 else y / beta
    return y if threshold is None else where(less(threshold, steep), x, y)


def mish(x: Value, *, threshold: float | None = None) -> Value:
    return x * tanh(softplus(x, threshold=threshold))


def softsign(x: Value) -> Value:
    return x / (1 + absolute(x))


def swish(x: Value, beta: float) -> Value:
    return silu(x) if beta == 1 else x * sigmoid(x * beta)


def leaky_relu(x: Value, slope: float) -> Value:
    return prelu(x, literal(slope, x.dtype))


def elu(x: Value, alpha: float, *, by_expm1: bool = False) -> Value:
    """`expm1` is more accurate near zero, and a little slower."""
    return where(less(0, x), x, (C_FUNCTIONS["expm1"](x) if by_expm1 else exp(x) - 1) * alpha)


def selu(x: Value, alpha: float, scale: float, *, by_expm1: bool = False) -> Value:
    return elu(x, alpha, by_expm1=by_expm1) * scale
