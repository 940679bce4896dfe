"""Operations on each element, with NumPy's broadcasting. Operands share one dtype."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opweld.dtypes import COMPLEX, FLOATS, NUMBERS, REAL, STORED, Array, DType, boolean
from opweld.errors import Error, Status
from opweld.ir import Definition, Invalid, Operand, TensorType, Trait, Value, check, primitive
from opweld.ir.requirements import broadcast_shapes

ANY_ORDER = Trait.COMMUTATIVE | Trait.ASSOCIATIVE
_BOOLEAN = frozenset({boolean})


def common_dtype(*operands: Value, among: frozenset[DType] = REAL) -> DType:
    dtype = operands[0].dtype
    for other in operands:
        if other.dtype is not dtype:
            raise Invalid(f"dtypes differ, {dtype} and {other.dtype}")
    if dtype not in among:
        raise Invalid(f"is not defined for {dtype}")
    return dtype


def unary(name: str, reference: Callable[..., Any], among: frozenset[DType]) -> Definition[[Value]]:
    def rule(x: Value) -> TensorType:
        return TensorType(common_dtype(x, among=among), x.shape)

    return Definition(name, rule, reference=reference, traits=Trait.ELEMENTWISE)


def binary(
    name: str,
    reference: Callable[..., Any],
    among: frozenset[DType] = NUMBERS,
    traits: Trait = Trait.NONE,
    result: DType | None = None,
) -> Definition[[Operand, Operand]]:
    def rule(a: Any, b: Any) -> TensorType:
        dtype = common_dtype(a, b, among=among)
        return TensorType(result or dtype, broadcast_shapes(a.shape, b.shape))

    return Definition(name, rule, reference=reference, traits=Trait.ELEMENTWISE | traits)


def _divide(a: Array, b: Array) -> Any:
    if a.dtype.kind == "f":
        return a / b
    a, b = np.broadcast_arrays(a, b)
    if (b == 0).any():
        raise Error("integer division by zero", Status.RUNTIME_FAULT)
    return (a - np.fmod(a, b)) // b


def _cast(x: Array, *, to: DType) -> Any:
    if x.dtype.kind != "f" or not to.is_integer:
        return x.astype(to.numpy)
    if to.is_narrow:
        low, high = to.limits
        return np.where((x > low - 1) & (x < high + 1), x, 0).astype(np.int8).astype(to.numpy)
    limits = np.iinfo(to.numpy)
    x = np.where(np.isnan(x), 0, x).astype(np.float64)
    inside = np.where(x >= limits.max, 0, np.maximum(x, limits.min)).astype(to.numpy)
    return np.where(x >= limits.max, np.array(limits.max, to.numpy), inside)


neg = unary("neg", np.negative, NUMBERS | COMPLEX)
conj = unary("conj", np.conjugate, COMPLEX)
absolute = unary("abs", np.abs, NUMBERS)
floor = unary("floor", np.floor, FLOATS)
ceil = unary("ceil", np.ceil, FLOATS)
sqrt = unary("sqrt", np.sqrt, FLOATS)
exp = unary("exp", np.exp, FLOATS)
log = unary("log", np.log, FLOATS)
sin = unary("sin", np.sin, FLOATS)
cos = unary("cos", np.cos, FLOATS)
tanh = unary("tanh", np.tanh, FLOATS)
erf = unary("erf", np.vectorize(math.erf, otypes=[float]), FLOATS)
logical_not = unary("not", np.logical_not, _BOOLEAN)

add = binary("add", np.add, traits=ANY_ORDER)
sub = binary("sub", np.subtract)
mul = binary("mul", np.multiply, traits=ANY_ORDER)
div = binary("div", _divide)  # integers round toward zero
power = binary("pow", np.power, FLOATS)
maximum = binary("max", np.maximum, traits=ANY_ORDER)
minimum = binary("min", np.minimum, traits=ANY_ORDER)
logical_and = binary("and", np.logical_and, _BOOLEAN, ANY_ORDER)
logical_or = binary("or", np.logical_or, _BOOLEAN, ANY_ORDER)
equal = binary("equal", np.equal, REAL, Trait.COMMUTATIVE, boolean)
less = binary("less", np.less, result=boolean)
less_equal = binary("less_equal", np.less_equal, result=boolean)


@primitive(np.where, Trait.ELEMENTWISE)
def where(condition: Value, a: Value, b: Value) -> TensorType:
    common_dtype(condition, among=_BOOLEAN)
    return TensorType(common_dtype(a, b), broadcast_shapes(condition.shape, a.shape, b.shape))


@primitive(_cast, Trait.ELEMENTWISE)
def cast(x: Value, *, to: DType) -> TensorType:
    """Floats become integers by rounding toward zero and saturating; NaN becomes 0.

    A float that a narrow integer cannot hold becomes 0 too, as in ml_dtypes.
    """
    check({x.dtype, to} <= STORED, "is not defined for complex numbers")
    check(to is not DType.f8e8m0, f"cannot round to {to}")
    return TensorType(to, x.shape)


def as_dtype(x: Value, dtype: DType) -> Value:
    return x if x.dtype is dtype else cast(x, to=dtype)


def widened(x: Value) -> Value:
    """In the dtype that arithmetic on it is done in: float32, for a half."""
    return as_dtype(x, x.dtype.computed)


def wrapped_to(x: Value, dtype: DType) -> Value:
    """A cast as frameworks make it: a float passes through a wide signed integer, and so wraps."""
    if not x.dtype.is_float or not dtype.is_integer or dtype.is_narrow:
        return as_dtype(x, dtype)
    if dtype is DType.u64:
        unsigned = cast(cast(x, to=dtype), to=DType.i64)
        return cast(where(less(x, 0), cast(x, to=DType.i64), unsigned), to=dtype)
    wide = DType.i32 if dtype.bytes < 4 or dtype is DType.i32 else DType.i64
    return as_dtype(cast(x, to=wide), dtype)


def clipped(x: Value, low: Operand | None, high: Operand | None) -> Value:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def is_within(x: Value, low: Operand, high: Operand) -> Value:
    return logical_and(less_equal(low, x), less_equal(x, high))


def not_equal(a: Operand, b: Operand) -> Value:
    return logical_not(equal(a, b))


def is_nan(x: Value) -> Value:
    return not_equal(x, x)


def sign(x: Value, *, keeps_nan: bool = True) -> Value:
    """Unless it is kept, a NaN gives 0."""
    signs = as_dtype(less(0, x), x.dtype) - as_dtype(less(x, 0), x.dtype)
    return where(equal(x, x), signs, x) if keeps_nan else signs
