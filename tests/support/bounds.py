"""Interval arithmetic that bounds, for each element, what a careful float32 evaluation can give."""

import math
from typing import NamedTuple

import numpy as np

from opweld.ir import Trait
from opweld.ir.sizes import substitute
from opweld.opset.interpreter import Interpreter

ROUNDING, TINY, HUGE = 2.0**-24, 2.0**-147, float(np.finfo(np.float32).max)
# Operations that never decrease with an operand, and how many roundings each may be off by.
MONOTONIC = {"add": 4, "sqrt": 4, "exp": 4, "tanh": 16, "erf": 16, "ceil": 0}
MONOTONIC |= dict.fromkeys(["max", "min", "reduce_max", "reduce_min", "max_pool"], 0)
MONOTONIC |= dict.fromkeys(["concat", "gather", "pad", "scatter", "where"], 0)


class Bounds(NamedTuple):
    value: np.ndarray  # the reference's, which says where the NaNs are
    low: np.ndarray
    high: np.ndarray

    def assert_holds(self, actual):
        assert (actual.dtype, actual.shape) == (self.value.dtype, self.value.shape)
        np.testing.assert_array_equal(np.isnan(actual), np.isnan(self.value))
        wrong = (actual < self.low) | (actual > self.high)
        assert not wrong.any(), [each[wrong][:4] for each in (actual, *self)]


class _Bounded(np.ndarray):
    """The reference's array, with its interval."""


def _interval(x):
    if isinstance(x, _Bounded):
        return x.interval
    return (x.astype(float),) * 2 if x.dtype.kind == "f" else (x, x)


def bounds_of(module, arrays):
    return [Bounds(np.asarray(x), *_interval(x)) for x in _Intervals().block(module.body, arrays)]


class _Intervals(Interpreter):
    def _primitive(self, op, operands):
        value = super()._primitive(op, [np.asarray(x) for x in operands])
        if value.dtype.kind != "f" or not any(x.dtype.kind == "f" for x in operands):
            return value
        attributes = {name: substitute(v, self.sizes) for name, v in op.attributes.items()}

        def function(*arrays):
            return np.asarray(op.definition.reference(*arrays, **attributes))

        with np.errstate(all="ignore"):
            low, high = _apply(op, function, [_interval(x) for x in operands])
        low = np.where(np.isnan(low) | (low < -HUGE), -np.inf, low)
        high = np.where(np.isnan(high) | (high > HUGE), np.inf, high)
        result = value.view(_Bounded)
        result.interval = [np.where(np.isnan(value), np.nan, edge) for edge in (low, high)]
        return result


def _apply(op, function, intervals):
    lows, highs = zip(*intervals, strict=True)
    if op.name == "sqrt":
        lows = [np.maximum(lows[0], 0)]
    if op.name in MONOTONIC or op.definition.has(Trait.VIEW):
        return _widened(function(*lows), function(*highs), MONOTONIC.get(op.name, 0))
    if op.name in ("reduce_sum", "average_pool"):
        terms = lows[0].size / max(function(lows[0]).size, 1)
        slack = _sum_error(terms + 9) * function(np.maximum(abs(lows[0]), abs(highs[0])))
        return _widened(function(*lows) - slack, function(*highs) + slack, 1)
    if op.name in ("matmul", "conv"):
        (a, b), (da, db) = zip(*(((h + x) / 2, (h - x) / 2) for x, h in intervals), strict=True)
        error = 64 * ROUNDING if op.name == "conv" else _sum_error(a.shape[-1])
        slack = function(abs(a) * error + da, abs(b) + db) + function(abs(a), db)
        # Each product may underflow.
        slack += 64 * TINY * (function(abs(a) + da, abs(b) + db) > 0)
        return function(a, b) - slack, function(a, b) + slack
    assert op.name in ("neg", "abs", "sub", "mul", "div", "pow"), op.name
    # The extremes lie at the corners, or where an operand is 0.
    corners = [[x, np.clip(0, x, h), h] for x, h in intervals]
    firsts, seconds = corners[0], [[y] for y in corners[1]] if corners[1:] else [[]]
    results = [function(x, *rest) for x in firsts for rest in seconds]
    low, high = np.min(results, 0), np.max(results, 0)
    if op.name == "div":
        low, high = (np.where((lows[1] <= 0) & (highs[1] >= 0), np.nan, x) for x in (low, high))
    return _widened(low, high, 4 * (len(intervals) - 1))


def _sum_error(terms):
    return (4 + 2 * math.sqrt(terms)) * ROUNDING


def _widened(low, high, roundings):
    """A zero stays exact."""

    def slack(x):
        return np.where(np.isfinite(x) & (x != 0), roundings * (ROUNDING * abs(x) + TINY), 0)

    return np.minimum(low, HUGE * 2) - slack(low), np.maximum(high, -HUGE * 2) + slack(high)
