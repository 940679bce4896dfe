"""Detecting that a size has overflowed, by computing it in floats as well."""

import math
from collections.abc import Collection, Iterator
from functools import reduce

from opweld.dsl.values import Val, maximum, val
from opweld.dtypes import f64
from opweld.ir import Shape, Size, Symbol
from opweld.ir.sizes import Call, Polynomial, products
from opweld.limits import MOST_ELEMENTS, MOST_IF_EMPTY

_WRAPS = 2**63


def rough_product(factors: Shape) -> Val:
    return reduce(Val.__mul__, map(_rough, factors))


def _rough(size: Size) -> Val:
    return val(size, f64) if isinstance(size, int) else val(size).to(f64)


def has_wrapped(size: Polynomial) -> Val:
    """Wrapping moves it by a multiple of 2^64, which is far more than floats round by."""
    exact = reduce(Val.__add__, map(rough_product, products(size)))
    return ~(abs(exact - _rough(size)) < _WRAPS)


def has_too_many_elements(shape: Shape) -> Val:
    sizes = list(map(_rough, shape))
    count = reduce(Val.__mul__, (maximum(size, 1) for size in sizes))
    is_empty = reduce(Val.__mul__, sizes) == 0
    return (count > MOST_ELEMENTS) | (is_empty & (count > MOST_IF_EMPTY))


def that_may_wrap(sizes: Shape, unbounded: Collection[Symbol]) -> Iterator[Polynomial]:
    """The sums within these sizes. Any symbol that is not `unbounded` is the length of an axis."""
    for size in sizes:
        if isinstance(size, Call):
            yield from that_may_wrap(size.arguments, unbounded)
        elif isinstance(size, Polynomial):
            for factors in products(size):
                yield from that_may_wrap(factors, unbounded)
            if _magnitude(size, unbounded) >= _WRAPS:
                yield size


def _magnitude(size: Size, unbounded: Collection[Symbol]) -> int:
    if isinstance(size, int):
        return abs(size)
    if isinstance(size, Call):
        return max(_magnitude(argument, unbounded) for argument in size.arguments)
    if isinstance(size, Polynomial):
        return sum(math.prod(_magnitude(x, unbounded) for x in each) for each in products(size))
    return _WRAPS if size in unbounded else MOST_ELEMENTS
