"""The register tile: the one inner loop of matmul, convolution and attention."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from opweld.dsl.control import loop, when
from opweld.dsl.function import target
from opweld.dsl.memory import Ptr
from opweld.dsl.routine import Parameter, PointerTo, Routine
from opweld.dsl.target import Tiling
from opweld.dsl.values import Int, Val, Var, fma, val
from opweld.dtypes import DType, boolean, i64

UNROLL = 4


class Rows(NamedTuple):
    """Rows of adjacent elements, `pitch` apart."""

    first: Ptr
    pitch: Int

    def row(self, i: Int) -> Ptr:
        return self.first + val(i) * self.pitch


class Lookahead(NamedTuple):
    """What to prefetch: from `distance` bytes past each panel, `step` further each UNROLL rows."""

    distance: Int = 0
    step: Int = 0


_NO_LOOKAHEAD = Lookahead()


def tile(
    a: list[Ptr],
    panel: Ptr,
    depth: Val,
    t: Tiling,
    ahead: Lookahead,
    finish: Callable[[int, int, Val], None],
) -> None:
    """Multiply a few rows by one panel, in registers, and `finish(row, column, vector)` each."""
    lanes, width = t.lanes(panel.dtype), t.width(panel.dtype)
    columns = range(0, width, lanes)
    totals = {(i, j): Var(val(0, panel.dtype, lanes)) for i in range(len(a)) for j in columns}

    def step(k: Val) -> None:
        right = {j: (panel + k * width + j).load(lanes) for j in columns}
        for i, row in enumerate(a):
            left = row[k].splat(lanes)
            for j in columns:
                totals[i, j].set(fma(left, right[j], totals[i, j]))

    unrolled = depth - depth % UNROLL
    fetch = Var(panel.address + ahead.distance)
    with loop(0, unrolled, UNROLL) as k:
        Ptr.at(fetch).prefetch()
        fetch.set(fetch + ahead.step)
        for offset in range(UNROLL):
            step(k + offset)
    with loop(unrolled, depth) as k:
        step(k)
    for (i, j), total in totals.items():
        finish(i, j, total.get())


@cache
def _strip_routine(dtype: DType) -> Routine:
    def body(
        rows: Val,
        a: Ptr,
        a_pitch: Val,
        b: Ptr,
        b_pitch: Val,
        c: Ptr,
        c_pitch: Val,
        panels: Val,
        depth: Val,
        accumulate: Val,
        distance: Val,
        step: Val,
    ) -> None:
        t = target().tiling

        def tiles(height: int) -> None:
            left = [a + a_pitch * i for i in range(height)]
            with loop(panels) as p:
                sums: list[tuple[Ptr, Val]] = []
                corner = c + p * t.width(dtype)

                def keep(i: int, j: int, total: Val) -> None:
                    sums.append((corner + c_pitch * i + j, total))

                tile(left, b + p * b_pitch, depth, t, Lookahead(distance, step), keep)
                with when(accumulate):
                    for place, total in sums:
                        place.store(total + place.load(total.lanes))
                with when(~accumulate):
                    for place, total in sums:
                        place.store(total)

        for height in range(1, t.rows + 1):
            with when(rows == height):
                tiles(height)

    matrix = (PointerTo(dtype), i64)
    parameters: list[Parameter] = [i64, *matrix, *matrix, *matrix, i64, i64, boolean, i64, i64]
    return Routine(f"opweld_strip_{dtype}", parameters, body=body)


def strip(
    rows: Int,
    a: Rows,
    panels: Rows,
    c: Rows,
    count: Int,
    depth: Int,
    accumulate: Val | bool = False,
    ahead: Lookahead = _NO_LOOKAHEAD,
) -> None:
    """`c = a @ b`, or `+=`, for up to one tile's rows of `a` and `count` panels of `b`.

    This is a call: the tile is compiled once, however many kernels use it.
    """
    _strip_routine(c.first.dtype)(rows, *a, *panels, *c, count, depth, accumulate, *ahead)
