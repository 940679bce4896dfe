"""Canonicalisation: rules that drop no-ops, and unify what exporters write in many ways."""

import math

import numpy as np

from opweld.dtypes import DType
from opweld.ir import Shape, Size, Value
from opweld.ir.sizes import product
from opweld.opset import (
    bias_add,
    broadcast_to,
    cast,
    concat,
    conv,
    gather,
    linear,
    literal,
    matmul,
    mv,
    narrow,
    pad,
    power,
    reduce_sum,
    reshape,
    squeeze,
    transpose,
)
from opweld.opset.elementwise import conj
from opweld.opset.halves import as_stored, stored_dtype
from opweld.rewrite.rules import need, need_scalar, rule, rules_in

_SUMS = (matmul, linear, conv, bias_add, reduce_sum)  # which start from 0, so never give -0


@rule(
    lambda x, *, to: cast(x, to=to),
    lambda x, *, shape: reshape(x, shape=shape),
    lambda x, *, shape: broadcast_to(x, shape=shape),
    lambda x, *, axis: concat(x, axis=axis),
    lambda x, fill, *, before, after: pad(x, fill, before=before, after=after),
    lambda x: x * 1,
)
def same_type_same_value(x: Value, **_: object) -> Value:
    return x  # the driver declines where the type would change


@rule(lambda x: x + 0)
def add_zero(x: Value) -> Value:
    is_sum = x.producer is not None and x.producer.definition in _SUMS
    need(is_sum or not x.dtype.is_float, "adding 0 changes -0")
    return x


@rule(lambda x, *, axis, count: narrow(x, axis=axis, start=0, count=count, step=1))
def whole_slice(x: Value, *, axis: int, count: Size) -> Value:
    need(count == x.shape[axis], "the slice is not the whole axis")
    return x


@rule(lambda x, *, first, then: reshape(reshape(x, shape=first), shape=then), shared=True)
def merge_reshapes(x: Value, *, first: Shape, then: Shape) -> Value:
    return reshape(x, shape=then)


@rule(
    lambda a, b, *, shape: reshape(matmul(a, b), shape=shape),
    lambda a, b, bias, *, shape: reshape(linear(a, b, bias), shape=shape),
)
def unflatten_product(a: Value, b: Value, bias: Value | None = None, *, shape: Shape) -> Value:
    """Tracing flattens a matmul's batch. Undoing that lets what follows fuse with it."""
    kept = a.rank - 1
    need(a.rank == b.rank <= 3 and len(shape) > a.rank, "it does not split one batch axis")
    batch, is_stacked = shape[:-kept], b.rank == 3
    splits = product(batch) == a.shape[0] and shape[-kept:] == (*a.shape[1:-1], b.shape[-1])
    need(splits and (b.shape[0] == a.shape[0] or not is_stacked), "it changes more than the batch")
    a = reshape(a, shape=(*batch, *a.shape[1:]))
    b = reshape(b, shape=(*batch, *b.shape[1:])) if is_stacked else b
    return linear(a, b, bias) if bias else matmul(a, b)


@rule(lambda x, *, first, then: transpose(transpose(x, perm=first), perm=then), shared=True)
def merge_transposes(x: Value, *, first: tuple[int, ...], then: tuple[int, ...]) -> Value:
    return transpose(x, perm=tuple(first[axis] for axis in then))


@rule(lambda x, *, perm: transpose(x, perm=perm))
def idle_transpose(x: Value, *, perm: tuple[int, ...]) -> Value:
    need(perm == tuple(range(x.rank)), "it moves axes")
    return x


@rule(lambda x, index, *, axis: gather(x, index, axis=axis))
def gather_one(x: Value, index: Value, *, axis: int) -> Value:
    position, size = int(need_scalar(index)), x.shape[axis]
    need(index.rank < 2, "the index adds axes")
    need(not isinstance(size, int) or -size <= position < size, "the index is out of range")
    one = narrow(x, axis=axis, start=position if position >= 0 else size + position, count=1)
    return one if index.rank else squeeze(one, [axis])


@rule(lambda x, y, *, shape: x + broadcast_to(y, shape=shape), shared=True)
def implicit_broadcast(x: Value, y: Value, *, shape: Shape) -> Value:
    return x + y


@rule(lambda x: power(x, 2))
def square(x: Value) -> Value:
    return x * x


@rule(lambda x: power(x, 3))
def cube(x: Value) -> Value:
    return x * x * x


@rule(lambda x, divisor: x / divisor)
def divide_by_constant(x: Value, divisor: Value) -> Value:
    number = need_scalar(divisor)
    need(x.dtype in (DType.f32, DType.f64), "the dtype may not hold the reciprocal")
    is_exact = abs(math.frexp(number)[0]) == 0.5 and 1e-30 < abs(number) < 1e30
    need(is_exact, "only a power of two has an exact reciprocal")
    return x * literal(np.full([1] * divisor.rank, 1 / number), x.dtype)


@rule(lambda a, x: mv(conj(a), x))
def conjugate_the_vector(a: Value, x: Value) -> Value:
    return conj(mv(a, conj(x)))


@rule(lambda table, index, *, axis: gather(table, index, axis=axis))
def widen_after_lookup(table: Value, index: Value, *, axis: int) -> Value:
    """An embedding of halves then stays in halves."""
    need(stored_dtype(table) is not table.dtype, "the table is not cast from halves")
    return cast(gather(as_stored(table), index, axis=axis), to=table.dtype)


RULES = rules_in(globals())
