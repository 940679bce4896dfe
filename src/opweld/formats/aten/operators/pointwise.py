"""Operators on each element, with PyTorch's promotion of dtypes."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from opweld import opset
from opweld.dtypes import DType, boolean
from opweld.formats.aten.table import (
    Out,
    Scalar,
    arithmetic,
    dtype_of,
    need,
    tensor,
    translates,
    unwrapped,
)
from opweld.ir import Value
from opweld.opset import (
    bitwise,
    equal,
    less,
    less_equal,
    libm,
    logical_and,
    logical_not,
    logical_or,
    where,
)
from opweld.opset.division import floor_divide, modulo
from opweld.opset.elementwise import clipped, is_nan, not_equal, sign

Formula = Callable[..., Value]


def _pointwise(name: str, formula: Formula, working: Callable[[Out], DType] | None = None) -> None:
    """Positional arguments become tensors of the working dtype: by default, the result's."""

    @translates(name, f"prims.{name}")
    def translate(out: Out, *operands: Scalar | None, **options: Any) -> Value:
        dtype = working(out) if working else arithmetic(out.dtype)
        converted = unwrapped if name.startswith("clamp") and dtype.is_integer else tensor
        values = (None if x is None else converted(x, dtype) for x in operands)
        if name == "pow" and dtype.is_integer and isinstance(operands[1], int):
            need(operands[1] >= 0, "it raises integers to a negative power")
        return formula(*values, **options)


def _scaled(b: Value, alpha: Scalar) -> Value:
    return b if isinstance(alpha, int | float) and alpha == 1 else b * unwrapped(alpha, b.dtype)


def _for_floats(function: Formula) -> Formula:
    return lambda x: function(x) if x.dtype.is_float else x


def _divide(a: Value, b: Value, *, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return floor_divide(a, b)
    return libm.trunc(a / b) if rounding_mode and a.dtype.is_float else a / b


def _power(a: Value, b: Value) -> Value:
    exponent = opset.known_scalar(b)
    if exponent in (1, 2, 3):
        return a if exponent == 1 else a * a if exponent == 2 else a * a * a
    if not a.dtype.is_float:
        return libm.integer_power(a, b)
    if exponent in (0.5, -0.5, -1, -2):
        positive = opset.sqrt(a) if abs(exponent) == 0.5 else _power(a, tensor(-exponent, a.dtype))
        return positive if exponent > 0 else 1 / positive
    return opset.power(a, b)


def _clamp(x: Value, min: Value | None = None, max: Value | None = None) -> Value:
    return clipped(x, *(None if each is None else tensor(each, x.dtype) for each in (min, max)))


def _round(x: Value, *, decimals: int = 0) -> Value:
    if decimals == 0:
        return libm.round_even(x) if x.dtype.is_float else x
    need(x.dtype.is_float, "it rounds integers to a power of ten")
    scale = 10.0 ** abs(decimals)
    return (
        libm.round_even(x * scale) / scale if decimals > 0 else libm.round_even(x / scale) * scale
    )


def _ignoring_nan(pick: Formula) -> Formula:
    return lambda a, b: where(is_nan(a), b, where(is_nan(b), a, pick(a, b)))


_FORMULAS: dict[str, Formula] = {
    "add": lambda a, b, third=None, *, alpha=1: a + _scaled(b, alpha if third is None else third),
    "sub": lambda a, b, third=None, *, alpha=1: a - _scaled(b, alpha if third is None else third),
    "mul": opset.mul,
    "div": _divide,
    "floor_divide": floor_divide,
    "remainder": partial(modulo, signs_zero=False),
    "pow": _power,
    "neg": opset.neg,
    "abs": opset.absolute,
    "sign": partial(sign, keeps_nan=False),
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / opset.sqrt(x),
    "exp2": lambda x: opset.power(2, x),
    "floor": _for_floats(opset.floor),
    "ceil": _for_floats(opset.ceil),
    "trunc": _for_floats(libm.trunc),
    "round": _round,
    "clamp": _clamp,
    "clamp_min": opset.maximum,
    "clamp_max": opset.minimum,
    "fmax": _ignoring_nan(opset.maximum),
    "fmin": _ignoring_nan(opset.minimum),
    "gelu": lambda x, *, approximate="none": opset.gelu(x, approximate=approximate == "tanh"),
    "hardswish": opset.hard_swish,
    "threshold_backward": lambda grad, x, threshold: where(
        less_equal(x, threshold), tensor(0, x.dtype), grad
    ),
    "bitwise_and": bitwise.bit_and,
    "bitwise_or": bitwise.bit_or,
    "bitwise_xor": bitwise.bit_xor,
    **dict.fromkeys(("bitwise_left_shift", "__lshift__"), bitwise.shift_left),
    **dict.fromkeys(("bitwise_right_shift", "__rshift__"), bitwise.shift_right),
    "fma": lambda a, b, c: a * b + c,
    "fmod": libm.fmod,
    "copysign": libm.copysign,
    **libm.C_FUNCTIONS,
    **{
        name: getattr(opset, name)
        for name in "maximum minimum sqrt exp log sin cos tanh erf relu sigmoid silu".split()  # noqa: SIM905
    },
}
_LOGIC: dict[str, Formula] = {
    "logical_and": logical_and,
    "logical_or": logical_or,
    "logical_xor": not_equal,
    "logical_not": logical_not,
}
_TESTS: dict[str, Formula] = {
    "eq": equal,
    "ne": not_equal,
    "lt": less,
    "le": less_equal,
    "gt": lambda a, b: less(b, a),
    "ge": lambda a, b: less_equal(b, a),
    "isnan": is_nan,
    "isinf": lambda x: equal(opset.absolute(tensor(x, DType.f64)), math.inf),
    "isfinite": lambda x: less(opset.absolute(tensor(x, DType.f64)), math.inf),
    "signbit": lambda x: less(libm.copysign(1, x) if x.dtype.is_float else x, 0),
}


def _promoted(out: Out) -> DType:
    plain = {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}
    a, b = (plain.get(type(x), x) for x in (out.argument(0), out.argument(-1)))
    dtype = dtype_of(torch.result_type(a, b))
    return DType.u8 if dtype is boolean else dtype


for _table, _working in ((_FORMULAS, None), (_LOGIC, lambda _: boolean), (_TESTS, _promoted)):
    for _name, _formula in _table.items():
        _pointwise(_name, _formula, _working)


@translates("bitwise_not")
def bitwise_not(out: Out, x: Value) -> Value:
    return logical_not(x) if x.dtype is boolean else bitwise.bit_not(x)


@translates("where.self", "prims.where")
def where_(out: Out, condition: Value, a: Scalar, b: Scalar) -> Value:
    return where(tensor(condition, boolean), tensor(a, out.dtype), tensor(b, out.dtype))


@translates("masked_fill")
def masked_fill(out: Out, x: Value, mask: Value, value: Scalar) -> Value:
    return where_(out, mask, unwrapped(value, out.dtype), x)
