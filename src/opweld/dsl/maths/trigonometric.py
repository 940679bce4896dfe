"""sin, cos and tan, and their inverses."""

import math

from opweld.dsl.maths.coefficients import ASIN, ATAN, COS, HALF_PI, HALF_PI_IN_PARTS, SIN
from opweld.dsl.maths.floats import (
    bits_of,
    has_fma,
    libm_where,
    nearest_integer,
    polynomial,
    sqrt,
    with_sign_of,
)
from opweld.dsl.values import Val, fma, unify, val, where
from opweld.dtypes import f32, f64

_LARGEST_ANGLE = 2.0**20  # beyond it, reducing an angle takes more digits of π than are kept


def _within_a_quadrant(angle: Val) -> tuple[Val, Val, Val]:
    """sin(r), cos(r) and n, where a positive angle is n · π/2 + r.

    This is Cody and Waite's reduction. `tail` collects what each step rounds away.
    """
    dtype = angle.dtype
    if dtype is f32 and not has_fma():  # the products with n would not be exact
        sine, cosine, quadrant = _within_a_quadrant(angle.to(f64))
        return sine.to(f32), cosine.to(f32), quadrant.to(bits_of(angle).dtype)
    n, quadrant = nearest_integer(angle, 2 / math.pi)
    first, *middle, last = HALF_PI_IN_PARTS[dtype]
    r, tail = fma(n, -first, angle), n * -last
    for part in middle:
        step = n * part
        before, r = r, r - step
        tail += (before - r - step) - fma(n, part, -step)
    square = r * r
    sine = r + fma(r * square, polynomial(square, SIN[dtype]), tail)
    cosine = 1 + fma(square, polynomial(square, (-0.5, *COS[dtype])), -r * tail)
    return sine, cosine, quadrant


def _negated_by(lowest_bit: Val, x: Val) -> Val:
    return (bits_of(x) ^ lowest_bit << x.dtype.bits - 1).bitcast(x.dtype)


def _times_sign(x: Val, y: Val) -> Val:
    return (bits_of(y) ^ bits_of(x) & bits_of(val(-0.0, x.dtype))).bitcast(x.dtype)


def _sine(angle: Val, quarter_turns: int) -> Val:
    sine, cosine, quadrant = _within_a_quadrant(angle)
    quadrant += quarter_turns
    return _negated_by(quadrant >> 1, where((quadrant & 1) == 0, sine, cosine))


def sin(x: Val) -> Val:
    return libm_where(abs(x) > _LARGEST_ANGLE, _times_sign(x, _sine(abs(x), 0)), "sin", x)


def cos(x: Val) -> Val:
    return libm_where(abs(x) > _LARGEST_ANGLE, _sine(abs(x), 1), "cos", x)


def tan(x: Val) -> Val:
    sine, cosine, quadrant = _within_a_quadrant(abs(x))
    is_even = (quadrant & 1) == 0
    ratio = where(is_even, sine, -cosine) / where(is_even, cosine, sine)
    return libm_where(abs(x) > _LARGEST_ANGLE, _times_sign(x, ratio), "tan", x)


def _turned(quarter_turns: Val, head: Val, tail: Val) -> Val:
    """head + tail, after up to two quarter turns. The small terms are added first."""
    high, low = HALF_PI[head.dtype]
    return fma(quarter_turns, high, head) + fma(quarter_turns, low, tail)


def _atan(quarter_turns: Val, slope: Val) -> Val:
    """For |slope| up to 1."""
    square = slope * slope
    return _turned(quarter_turns, slope, slope * square * polynomial(square, ATAN[slope.dtype]))


def atan(x: Val) -> Val:
    is_steep = abs(x) > 1
    return with_sign_of(
        x, _atan(where(is_steep, val(1, x.dtype), 0), where(is_steep, -1 / abs(x), abs(x)))
    )


def atan2(y: Val, x: Val) -> Val:
    y, x = unify(y, x)
    is_steep, is_left = abs(y) > abs(x), bits_of(x) < 0
    slope = where(is_steep, abs(x), abs(y)) / where(is_steep, abs(y), abs(x))
    slope = where(abs(x) == abs(y), where(y == 0, abs(y), 1), slope)  # for 0 / 0 and ∞ / ∞
    quarter_turns = where(is_steep, 1, where(is_left, val(2, x.dtype), 0))
    return with_sign_of(y, _atan(quarter_turns, where(is_steep ^ is_left, -slope, slope)))


def _arc(x: Val) -> tuple[Val, Val, Val]:
    """Whether |x| is over ½, and a head and a tail whose sum is acos|x| if so, or else asin|x|."""
    is_large = abs(x) > 0.5
    square = where(is_large, fma(abs(x), -0.5, 0.5), x * x)
    head = where(is_large, 2 * sqrt(square), abs(x))
    return is_large, head, head * square * polynomial(square, ASIN[x.dtype])


def asin(x: Val) -> Val:
    is_large, head, tail = _arc(x)
    return with_sign_of(x, _turned(where(is_large, val(-1, x.dtype), 0), head, tail))


def acos(x: Val) -> Val:
    is_large, head, tail = _arc(x)
    quarter_turns = where(is_large, where(x < 0, val(-2, x.dtype), 0), -with_sign_of(x, 1.0))
    return abs(_turned(quarter_turns, head, tail))
