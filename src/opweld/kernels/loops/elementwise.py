"""Kernels for element-wise operations and for the step of each reduction."""

import operator
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from opweld import opset
from opweld.dsl import maths
from opweld.dsl.control import repeat_while
from opweld.dsl.lookups import looked_up
from opweld.dsl.maths import (
    exponential,
    floats,
    hyperbolic,
    logarithm,
    powers,
    special,
    trigonometric,
)
from opweld.dsl.storage import convert, from_stored, stored_type, to_stored
from opweld.dsl.values import (
    Val,
    Var,
    clamp,
    intrinsic,
    lane_bits,
    larger,
    maximum,
    minimum,
    unify,
    val,
    vector_of,
    where,
)
from opweld.dsl.view import View
from opweld.dtypes import (
    COMPLEX,
    FLOATS,
    INTEGERS,
    NUMBERS,
    REAL,
    STORED,
    DType,
    boolean,
    f32,
    f64,
    i8,
    i32,
    u8,
)
from opweld.ir import Definition
from opweld.kernels.core.formats import Format
from opweld.kernels.core.registry import AGNOSTIC, ANY_DTYPE, Form, Takes, kernel
from opweld.kernels.core.task import fault_if
from opweld.opset import bitwise, libm, quantised
from opweld.opset.elementwise import conj
from opweld.opset.halves import HALVES, as_half, widen
from opweld.opset.reductions import MONOIDS

_BOOLEAN = Takes(dtype=boolean)
_C_FUNCTIONS: list[Callable[..., Val]] = [
    *(trigonometric.tan, trigonometric.asin, trigonometric.acos),
    *(trigonometric.atan, trigonometric.atan2),
    *(hyperbolic.sinh, hyperbolic.cosh, hyperbolic.asinh, hyperbolic.acosh, hyperbolic.atanh),
    *(exponential.expm1, logarithm.log1p, logarithm.log2, logarithm.log10),
    *(special.erfc, powers.hypot),
]


class _Element(NamedTuple):
    emit: Callable[..., Val]
    dtypes: Iterable[DType] = NUMBERS
    cost: int = 1
    output: Takes = AGNOSTIC


ELEMENTS: dict[Definition[...], _Element] = {
    opset.neg: _Element(operator.neg, NUMBERS | COMPLEX),
    opset.absolute: _Element(abs),
    opset.floor: _Element(partial(intrinsic, "floor"), FLOATS),
    opset.ceil: _Element(partial(intrinsic, "ceil"), FLOATS),
    opset.logical_not: _Element(operator.invert, [boolean]),
    opset.add: _Element(operator.add),
    opset.sub: _Element(operator.sub),
    opset.mul: _Element(operator.mul),
    opset.maximum: _Element(maximum),
    opset.minimum: _Element(minimum),
    opset.logical_and: _Element(operator.and_, [boolean]),
    opset.logical_or: _Element(operator.or_, [boolean]),
    opset.equal: _Element(operator.eq, REAL, output=_BOOLEAN),
    opset.less: _Element(operator.lt, output=_BOOLEAN),
    opset.less_equal: _Element(operator.le, output=_BOOLEAN),
    opset.div: _Element(operator.truediv, FLOATS, 4),
    opset.sqrt: _Element(maths.sqrt, FLOATS, 5),
    opset.exp: _Element(maths.exp, FLOATS, 10),
    opset.log: _Element(maths.log, FLOATS, 14),
    opset.erf: _Element(maths.erf, FLOATS, 12),
    opset.tanh: _Element(maths.tanh, FLOATS, 12),
    libm.round_even: _Element(partial(intrinsic, "rint"), FLOATS),
    libm.trunc: _Element(partial(intrinsic, "trunc"), FLOATS),
    libm.copysign: _Element(partial(intrinsic, "copysign"), FLOATS),
    bitwise.bit_and: _Element(operator.and_, INTEGERS),
    bitwise.bit_or: _Element(operator.or_, INTEGERS),
    bitwise.bit_xor: _Element(operator.xor, INTEGERS),
    opset.sin: _Element(trigonometric.sin, FLOATS, 14),
    opset.cos: _Element(trigonometric.cos, FLOATS, 14),
    opset.power: _Element(powers.power, FLOATS, 45),
    libm.fmod: _Element(powers.fmod, FLOATS, 8),
    libm.C_FUNCTIONS["lgamma"]: _Element(partial(floats.libm, "lgamma"), FLOATS, 200),
    **{
        libm.C_FUNCTIONS[function.__name__]: _Element(function, FLOATS, 25)
        for function in _C_FUNCTIONS
    },
}

for _definition, (_emit, _dtypes, _cost, _output) in ELEMENTS.items():
    kernel(_definition, Form.ELEMENT, dtypes=_dtypes, output=_output, cost=_cost)(_emit)
for _definition, (_combine, _) in MONOIDS.items():
    kernel(_definition, Form.REDUCTION, dtypes=NUMBERS)(ELEMENTS[_combine].emit)
kernel(opset.where, Form.ELEMENT, inputs=[_BOOLEAN])(where)


@kernel(widen, Form.ELEMENT, dtypes=[f32], inputs=[ANY_DTYPE])
@kernel(as_half, Form.ELEMENT, dtypes=HALVES, inputs=[ANY_DTYPE])
def unchanged(x: Val, **_: DType) -> Val:
    return x  # halves are widened when they are loaded, and rounded when they are stored


@kernel(opset.cast, Form.ELEMENT, dtypes=STORED, inputs=[ANY_DTYPE])
def cast(x: Val, *, to: DType) -> Val:
    return convert(x, to)


@kernel(bitwise.reinterpret, Form.ELEMENT, dtypes=STORED, inputs=[ANY_DTYPE])
def reinterpret(x: Val, *, source: DType, to: DType) -> Val:
    return from_stored(to_stored(x, source).bitcast(stored_type(to)), to)


@kernel(quantised.quantise, Form.ELEMENT, dtypes=[i8, u8], inputs=[Takes(dtype=f32)] * 2, cost=6)
def quantise(x: Val, scale: Val, zero_point: Val) -> Val:
    """The quotient is made small first, so that one addition can both round and convert it."""
    steps, dtype = x / scale, zero_point.dtype
    above = where(steps > -512, steps, -512)  # a NaN too
    _, whole = floats.nearest_integer(where(above < 512, above, 512))
    result = clamp(whole + zero_point.to(i32), *dtype.limits)
    return (where(steps == steps, result, 0) if dtype is i8 else result).to(dtype)


@kernel(quantised.nearest_within, Form.ELEMENT, dtypes=[i32], inputs=[Takes(dtype=f32)] * 3, cost=2)
def nearest_within(x: Val, low: Val, high: Val) -> Val:
    above = larger(x, low)
    return floats.nearest_integer(where(above < high, above, high))[1]


def dequantise(x: Val, scale: Val, zero_point: Val) -> Val:
    return (x.to(i32) - zero_point.to(i32)).to(f32) * scale


for _bytes in (Takes(dtype=i8), Takes(dtype=u8)):
    _ports = [_bytes, AGNOSTIC, _bytes]
    kernel(quantised.dequantise, Form.ELEMENT, dtypes=[f32], inputs=_ports, cost=2)(dequantise)


@kernel(
    quantised.look_up, Form.ELEMENT, dtypes=[i8, u8], inputs=[ANY_DTYPE, Takes(Format.ND)], cost=6
)
def look_up(x: Val, table: View) -> Val:
    return looked_up(table.origin, x)


@kernel(conj, Form.ELEMENT, dtypes=COMPLEX)
def conjugate(z: Val) -> Val:
    return z * vector_of([1, -1] * (z.lanes // 2), z.dtype)


def _quotient(a: Val, b: Val) -> Val:
    """CPUs divide only floats by the vector. One with more digits than `a` is exact enough."""
    if a.dtype.bits == 64:
        return a / b
    real = f32 if a.dtype.bits < 32 else f64
    return (a.to(real) / b.to(real)).truncated(i32 if real is f32 else a.dtype).to(a.dtype)


@kernel(opset.div, Form.ELEMENT, dtypes=INTEGERS, cost=20)
def divide_integers(a: Val, b: Val) -> Val:
    fault_if(b == 0, "integer division by zero")
    if a.dtype.kind == "uint":
        return _quotient(a, maximum(b, 1))
    # Both 0 and the lowest number divided by -1 would trap.
    return where(b == -1, -a, _quotient(a, where((b == 0) | (b == -1), 1, b)))


@kernel(libm.fmod, Form.ELEMENT, dtypes=INTEGERS, cost=20)
def integer_remainder(a: Val, b: Val) -> Val:
    return a - divide_integers(a, b) * b


def _is_a_count(places: Val) -> Val:
    return (places >= 0) & (places < places.dtype.bits)


@kernel(bitwise.shift_left, Form.ELEMENT, dtypes=INTEGERS)
def shift_left(a: Val, places: Val) -> Val:
    return where(_is_a_count(places), a << places, 0)


@kernel(bitwise.shift_right, Form.ELEMENT, dtypes=INTEGERS)
def shift_right(a: Val, places: Val) -> Val:
    return where(_is_a_count(places), a >> places, where(a < 0, val(-1, a.dtype), 0))


@kernel(libm.integer_power, Form.ELEMENT, dtypes=INTEGERS, cost=20)
def integer_power(a: Val, b: Val) -> Val:
    a, b = unify(a, b)
    result, square, times = Var(a * 0 + 1), Var(a), Var(where(b < 0, b & 1, b))
    with repeat_while(lambda: lane_bits(times != 0) != 0):
        result.set(where((times & 1) != 0, result * square, result))
        square.set(square * square)
        times.set(times >> 1)
    return where((b >= 0) | (abs(a) == 1), result, 0)
