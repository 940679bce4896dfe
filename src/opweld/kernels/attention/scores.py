"""Rows of attention scores: masking them, and turning them into softmax weights."""

import math
from collections.abc import Callable
from functools import cache

from opweld.dsl.control import leave, loop, repeat_while, vectors
from opweld.dsl.function import target
from opweld.dsl.maths import exp_weight
from opweld.dsl.memory import Ptr
from opweld.dsl.routine import Parameter, PointerTo, Routine
from opweld.dsl.values import (
    Int,
    Val,
    Var,
    fma,
    lane_bits,
    larger,
    maximum,
    val,
    where,
)
from opweld.dsl.view import Point, View
from opweld.dtypes import DType, i64
from opweld.ir.sizes import Size, least
from opweld.kernels.core.rows import Rows
from opweld.kernels.core.task import scratch


def scratch_rows(dtype: DType, rows: Size, pitch: Size) -> Rows:
    return Rows(scratch(dtype, rows * pitch), pitch)


@cache
def _weights_routine(dtype: DType, width: int) -> Routine:
    """Replaces whole panels of scores with `exp(score - highest)`, and gives their sum."""

    def body(scores: Ptr, count: Val, highest: Val) -> None:
        total, paired = Var(val(0, dtype, width)), (count + width - 1) // (2 * width) * (2 * width)
        # Two panels at a time, since one exp is a long chain of dependent steps.
        for start, stop, lanes in ((0, paired, 2 * width), (paired, count, width)):
            with loop(start, stop, lanes) as key:
                weight = exp_weight((scores + key).load(lanes) - highest)
                (scores + key).store(weight)
                total.set(total + weight.fold(Val.__add__, width))
        leave(total.get().fold(Val.__add__))

    parameters: list[Parameter] = [PointerTo(dtype), i64, dtype]
    return Routine(f"opweld_weights_{dtype}_{width}", parameters, dtype, body=body)


def add_mask(scores: Ptr, mask: View, scale: float, seen: Int) -> Val:
    """Scale the first `seen` scores of a row, add the mask's row, and give the highest."""
    width = target().tiling.width(scores.dtype)
    peak = Var(val(-math.inf, scores.dtype, width))

    def add(key: Val, count: Int) -> None:
        point = Point().along(0, key, width, count)
        score = fma((scores + key).load(width), scale, mask.load(point))
        score = where(point.mask, score, -math.inf)
        (scores + key).store(score)
        peak.set(larger(peak, score))

    vectors(mask.shape[0], width, add, 0, seen)
    return peak.get().fold(larger)


def weigh(scores: Ptr, seen: Int, highest: Val) -> Val:
    """Turn the first `seen` scores of a row into unnormalised weights, and give their sum."""
    routine = _weights_routine(scores.dtype, target().tiling.width(scores.dtype))
    return maximum(routine(scores, seen, highest), 1)  # it is below 1 only when there are no keys


def keys_seen(mask_of: Callable[[Val], View], rows: Val, keys: Size, width: int) -> Val:
    """How many keys are left without the last panels, which the mask hides from all these rows."""
    seen = Var(least(keys, width))
    with loop(rows) as i:
        mask, end = mask_of(rows - 1 - i), Var(keys)  # a causal mask's last row sees the most
        with repeat_while(lambda: end > seen):
            start = (end - 1) // width * width
            point = Point().along(0, start, width, end - start)
            is_shown = point.mask & (mask.load(point) != -math.inf)
            seen.set(where(lane_bits(is_shown) != 0, end, seen))
            end.set(start)
    return seen.get()
