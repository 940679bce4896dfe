"""Python's arithmetic on the numbers of a graph, and of its guards.

An integer is a size, a truth is the size 0 or 1, and a float is a float64 scalar.
"""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any, cast

import torch

from opweld import opset
from opweld.dtypes import boolean, f64, i64
from opweld.errors import Unsupported
from opweld.formats.aten.table import Scalar, need, tensor
from opweld.ir import Size, Value
from opweld.ir.sizes import Symbolic, at_most, clamp, greatest, least, product
from opweld.opset import libm
from opweld.opset.assertions import ensure, truth_of

_VAST = 1 << 61  # guards compare sizes with the largest int64, which a difference would overflow


def truth(x: Scalar) -> Size:
    if isinstance(x, Value | float):
        return truth_of(tensor(x, boolean))
    return least(x if at_most(0, x) else greatest(x, -x), 1)


def _capped(x: Size) -> Size:
    return clamp(x, -_VAST, _VAST) if isinstance(x, int) else x


def _less(a: Size, b: Size) -> Size:
    return clamp(_capped(b) - _capped(a), 0, 1)


def _differs(a: Size, b: Size) -> Size:
    return truth(_capped(a) - _capped(b))


def _floor_divide(a: Size, b: Size) -> Size:
    if at_most(b, -1):
        return _floor_divide(-a, -b)
    ensure(b - 1, "a size is divided by {}", b)
    return a // b


def _power(base: Size, exponent: Size) -> Size:
    need(isinstance(exponent, int) and 0 <= exponent < 64, f"a size has the exponent {exponent}")
    assert isinstance(exponent, int)
    return product([base] * exponent)


def _of_truths(function: Callable[..., Size]) -> Callable[..., Size]:
    def checked(*operands: Size) -> Size:
        need(all(at_most(0, x) and at_most(x, 1) for x in operands), "it takes a size's bits")
        return function(*operands)

    return checked


def _whole(rounding: Callable[[Value], Value]) -> Callable[[Value], Size]:
    return lambda x: opset.size_of(opset.as_dtype(rounding(x), i64))


def _test(comparison: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Size]:
    return lambda a, b: truth_of(comparison(a, b))


def _same(x: Any) -> Any:
    return x


# For each function, what it does to integers, and to floats. Without the first, it takes floats.
FUNCTIONS: dict[Any, tuple[Callable[..., Any] | None, Callable[..., Any] | None]] = {
    **{f: (f, f) for f in (operator.add, operator.sub, operator.mul)},
    torch.sym_sum: (lambda *terms: sum(terms), None),
    operator.neg: (operator.neg, opset.neg),
    operator.pos: (_same, _same),
    operator.abs: (lambda x: greatest(x, -x), opset.absolute),
    operator.floordiv: (_floor_divide, None),
    operator.mod: (lambda a, b: a - _floor_divide(a, b) * b, None),
    operator.truediv: (None, opset.div),
    operator.pow: (_power, opset.power),
    operator.lshift: (lambda a, b: a * _power(2, b), None),
    operator.rshift: (lambda a, b: a // _power(2, b), None),
    operator.lt: (_less, _test(opset.less)),
    operator.gt: (lambda a, b: _less(b, a), _test(lambda a, b: opset.less(b, a))),
    operator.le: (lambda a, b: 1 - _less(b, a), _test(opset.less_equal)),
    operator.ge: (lambda a, b: 1 - _less(a, b), _test(lambda a, b: opset.less_equal(b, a))),
    operator.eq: (lambda a, b: 1 - _differs(a, b), _test(opset.equal)),
    operator.ne: (_differs, _test(lambda a, b: opset.logical_not(opset.equal(a, b)))),
    operator.and_: (_of_truths(least), None),
    operator.or_: (_of_truths(greatest), None),
    torch.sym_not: (lambda x: 1 - truth(x), None),
    torch.sym_ite: (
        lambda test, a, b: b + truth(test) * (a - b),
        lambda test, a, b: opset.where(tensor(test, boolean), a, b),
    ),
    torch.sym_min: (lambda *xs: least(*map(_capped, xs)), lambda *xs: reduce(opset.minimum, xs)),
    torch.sym_max: (lambda *xs: greatest(*map(_capped, xs)), lambda *xs: reduce(opset.maximum, xs)),
    torch.sym_float: (None, _same),
    **dict.fromkeys((torch.sym_sqrt, math.sqrt), (None, opset.sqrt)),
    **dict.fromkeys((torch.sym_int, math.trunc), (_same, _whole(libm.trunc))),
    math.floor: (_same, _whole(opset.floor)),
    math.ceil: (_same, _whole(opset.ceil)),
    round: (_same, _whole(libm.round_even)),
    math.log2: (None, libm.C_FUNCTIONS["log2"]),
}


def apply(function: Any, *operands: Any) -> Scalar:
    on_sizes, on_floats = FUNCTIONS[function]
    need(all(isinstance(x, Value | Symbolic | int | float) for x in operands), "it takes no number")
    try:
        if on_sizes and all(isinstance(x, Symbolic | int) for x in operands):
            result = on_sizes(*(int(x) if isinstance(x, int) else x for x in operands))
        elif on_floats:
            result = on_floats(*(tensor(x, f64) for x in operands))
        else:
            raise Unsupported(f"it applies {function.__name__} to floats")
    except TypeError:
        raise Unsupported(f"it gives {function.__name__} {len(operands)} operands") from None
    if isinstance(result, int):
        need(abs(result) < 1 << 64, "an integer is too large")
    return cast(Scalar, result)
