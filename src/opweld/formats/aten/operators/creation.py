"""Operators that make tensors, random ones included."""

from typing import Any

from opweld import opset
from opweld.dtypes import boolean, f32, f64, i64, u32
from opweld.formats.aten.operators.assertions import ensure_all
from opweld.formats.aten.table import (
    Out,
    Scalar,
    need,
    number,
    tensor,
    translates,
    unwrapped,
    widened,
)
from opweld.ir import Size, Value
from opweld.ir.sizes import at_most, product
from opweld.opset import random
from opweld.opset.bitwise import shift_left
from opweld.opset.elementwise import is_within
from opweld.opset.libm import fmod
from opweld.opset.ordering import argsort


@translates(
    *("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"),
    *("zeros", "zeros_like", "new_zeros", "zero", "_efficientzerotensor"),
    *("prims.empty_strided", "prims.empty_permuted"),
)
def zeros(out: Out, *_: Any, **__: Any) -> Value:
    return tensor(0, out.dtype)


@translates("ones", "ones_like", "new_ones")
def ones(out: Out, *_: Any, **__: Any) -> Value:
    return tensor(1, out.dtype)


@translates("full", "full_like", "fill", "prims.fill")
def full(out: Out, _: Any, value: Scalar, **__: Any) -> Value:
    rounds = out.dtype.is_float and product(out.shape) == 1  # as eager does for one element
    return (tensor if rounds else unwrapped)(value, out.dtype)


@translates("scalar_tensor")
def scalar_tensor(out: Out, value: Scalar, **_: Any) -> Value:
    return full(out, None, value)


@translates("arange.start", "arange.start_step")
def arange(out: Out, start: Scalar, end: Scalar, step: Scalar = 1, **_: Any) -> Value:
    dtype = f64 if out.dtype.is_float else i64
    steps = opset.as_dtype(opset.iota(count=out.shape[0]), dtype)
    return steps * tensor(step, dtype) + tensor(start, dtype)


@translates("arange.default")
def arange_from_zero(out: Out, end: Scalar, **_: Any) -> Value:
    return opset.iota(count=out.shape[0])


@translates("prims.iota")
def iota(out: Out, length: Size, *, start: Scalar, step: Scalar, **_: Any) -> Value:
    return arange(out, start, length, step)


def _own_generator(generator: object) -> None:
    need(generator is None, "it has a generator of its own")


@translates("rand", "rand_like")
def rand(out: Out, _: Any, *, generator: object = None, **__: Any) -> Value:
    _own_generator(generator)
    return random.uniform(out.key(), out.shape, out.dtype)


@translates("randn", "randn_like")
def randn(out: Out, _: Any, *, generator: object = None, **__: Any) -> Value:
    _own_generator(generator)
    return random.normal((out.key(), out.key()), out.shape, out.dtype)


@translates("uniform", "prims.uniform")
def uniform(out: Out, _: Any, low: Scalar = 0, high: Scalar = 1, **options: Any) -> Value:
    ensure_all(opset.less_equal(tensor(low, f64), tensor(high, f64)), "uniform: from is over to")
    unit = widened(rand(out, None, **options))
    return unit * (tensor(high, unit.dtype) - tensor(low, unit.dtype)) + tensor(low, unit.dtype)


@translates("prims.normal", "normal_functional")
def normal(out: Out, _: Any, mean: Scalar = 0, std: Scalar = 1, **options: Any) -> Value:
    unit = widened(randn(out, None, **options))
    return unit * tensor(std, unit.dtype) + tensor(mean, unit.dtype)


@translates("bernoulli")
def bernoulli(out: Out, x: Value, p: Scalar | None = None, *, generator: object = None) -> Value:
    _own_generator(generator)
    chance = tensor(x if p is None else p, f32)
    ensure_all(is_within(chance, 0, 1), "bernoulli: a probability is not between 0 and 1")
    return opset.less(random.uniform(out.key(), out.shape, f32), chance)


@translates("randint.low")
def randint_between(out: Out, low: Size, high: Size, _: Any, **__: Any) -> Value:
    need(at_most(high - low, 1 << 48), "its range is too wide")
    upper, lower = (tensor(random.random_bits(out.key(), shape=out.shape), i64) for _ in range(2))
    return fmod(opset.absolute(shift_left(upper, 31) + lower), tensor(high - low, i64)) + tensor(
        low, i64
    )


@translates("randint.default")
def randint(out: Out, high: Size, size: Any, **_: Any) -> Value:
    return randint_between(out, 0, high, size)


@translates("randperm.default")
def randperm(out: Out, count: Size, **_: Any) -> Value:
    upper, lower = (tensor(random.random_bits(out.key(), shape=(count,)), i64) for _ in range(2))
    return argsort(shift_left(upper, 32) + lower, axis=0)


@translates("native_dropout")
def dropout(out: Out, x: Value, p: Scalar, train: bool | None) -> tuple[Value, Value]:
    need(train is False or 0 <= number(p) <= 1, f"{p} is no probability")
    if train is False or number(p) in (0, 1):
        drops = train is not False and p == 1
        return x * (1 - drops), tensor(not drops, boolean)
    threshold = tensor(min(round(number(p) * 2**32), 2**32 - 1), u32)
    kept = opset.less_equal(threshold, random.random_bits(out.key(), shape=x.shape))
    return widened(x) * (tensor(kept, x.dtype.computed) * (1 / (1 - number(p)))), kept
