"""The p-norms that the distance kernels share: each one's terms, and their derivatives."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from opweld.dsl.maths import positive_power, sqrt
from opweld.dsl.values import Val, clamp, fma, intrinsic, maximum, val, where
from opweld.dtypes import DType, f32, i32, i64


class Norm(NamedTuple):
    """A p-norm. Here d is a difference, g a gradient and D a distance.

    Attributes:
        add: (total, d) to the next total.
        root: the last total to D.
        weights: (g, D) to the numbers of one pair that `add_slope` takes.
        add_slope: (total, d, *weights) to the next total of the gradient.
        cost: rough cycles per vector.
        may_overflow: whether a total can leave the range of floats though D would not.
        needs_scaling: whether `add` must be given differences that are scaled to at most 1.
    """

    add: Callable[[Val, Val], Val]
    root: Callable[[Val], Val]
    weights: Callable[[Val, Val], list[Val]]
    add_slope: Callable[..., Val]
    cost: int = 1
    may_overflow: bool = False
    needs_scaling: bool = False


def smallest_exact(dtype: DType) -> float:
    """The least magnitude that loses no digits to underflow in arithmetic with ordinary numbers."""
    limits = np.finfo(dtype.numpy)
    return float(limits.tiny / limits.eps)


def _with_sign_of(d: Val, size: Val | float) -> Val:
    """`size` with the sign of `d`, or `d` itself where that is 0 or NaN."""
    return where(abs(d) > 0, intrinsic("copysign", size, d), d)


def max_abs(total: Val, d: Val) -> Val:
    """max(total, |d|). Compared as integers, so that NaN is the largest."""
    bits = i32 if d.dtype is f32 else i64
    return maximum(total.bitcast(bits), abs(d).bitcast(bits)).bitcast(d.dtype)


def _unless_zero(distance: Val, weight: Val) -> Val:
    return where(distance == 0, 0, weight)


def _gradient_and_divisor(g: Val, distance: Val) -> list[Val]:
    """Kept apart, since `g / D` and `1 / D` could both overflow."""
    return [_unless_zero(distance, g), where(distance == 0, 1, distance)]


def _with_nan_of(distance: Val, g: Val) -> Val:
    return where(distance > 0, g, distance)


def _largest_slope(total: Val, d: Val, g: Val, distance: Val) -> Val:
    return fma(where(abs(d) == distance, intrinsic("copysign", 1.0, d), 0), g, total)


def _cubic_slope(total: Val, d: Val, g: Val, distance: Val) -> Val:
    ratio = d / distance
    return fma(ratio * abs(ratio), g, total)


def _same(total: Val) -> Val:
    return total


NORMS: dict[float, Norm] = {
    0: Norm(
        lambda total, d: total + where(abs(d) > 0, 1, d),
        _same,
        lambda g, distance: [],
        lambda total, d: total,
    ),
    0.5: Norm(
        lambda total, d: total + sqrt(abs(d)),
        lambda total: total * total,
        lambda g, distance: [_unless_zero(distance, g * sqrt(distance))],
        lambda total, d, w: fma(_with_sign_of(d, 1 / sqrt(abs(d))), w, total),
        cost=6,
    ),
    1: Norm(
        lambda total, d: total + abs(d),
        _same,
        lambda g, distance: [g],
        lambda total, d, g: fma(_with_sign_of(d, 1.0), g, total),
    ),
    2: Norm(
        lambda total, d: fma(d, d, total),
        sqrt,
        _gradient_and_divisor,
        lambda total, d, g, distance: fma(d / distance, g, total),
        may_overflow=True,
    ),
    3: Norm(
        lambda total, d: fma(d * d, abs(d), total),
        lambda total: positive_power(total, total * 0 + 1 / 3),
        _gradient_and_divisor,
        _cubic_slope,
        may_overflow=True,
    ),
    math.inf: Norm(
        max_abs,
        _same,
        lambda g, distance: [_with_nan_of(distance, g), distance],
        _largest_slope,
    ),
}


def norm_for(p: float, dtype: DType) -> Norm:
    """One of `NORMS`, or else the general norm, whose p may be known only at run time."""
    return NORMS[p] if p in NORMS else _general_norm(val(p, dtype.computed))


def _general_norm(p: Val) -> Norm:
    """For a positive and finite p."""
    p = clamp(p, 1e-30, 1e30)

    def add_slope(total: Val, d: Val, g: Val, distance: Val) -> Val:
        ratio = abs(d) / distance
        slope = where(ratio > 0, positive_power(ratio, p - 1), ratio)
        return fma(_with_sign_of(d, slope), g, total)

    return Norm(
        lambda total, d: total + where(d == 0, 0, positive_power(abs(d), p)),
        lambda total: positive_power(total, 1 / p),
        lambda g, distance: [_with_nan_of(distance, g), distance],
        add_slope,
        cost=25,
        needs_scaling=True,
    )
