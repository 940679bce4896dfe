"""The register tile: the one inner loop of matmul, convolution and attention."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from opweld.dsl.control import leave, loop, when
from opweld.dsl.memory import Ptr
from opweld.dsl.routine import Parameter, PointerTo, Routine
from opweld.dsl.target import Tiling
from opweld.dsl.values import Int, Val, Var, fma, val
from opweld.dtypes import DType, boolean, i64

PREFETCH_EVERY = 4  # rows of a panel
_UNROLL = 8
_CACHE_LINE = 64

AddProduct = Callable[[Val, Val, Val], Val]  # (left, right, total) -> total


class Rows(NamedTuple):
    """Rows of adjacent elements, `pitch` apart."""

    first: Ptr
    pitch: Int

    def row(self, i: Int) -> Ptr:
        return self.first + val(i) * self.pitch

    def from_column(self, j: Int) -> "Rows":
        return Rows(self.first + j, self.pitch)

    def prefetch(self, rows: int, columns: int) -> None:
        for i in range(rows):
            for j in range(0, columns, _CACHE_LINE // self.first.dtype.bytes):
                (self.row(i) + j).prefetch()


def rows_between(first: Ptr, second: Ptr) -> Rows:
    return Rows(first, (second.address - first.address) / first.dtype.bytes)


class Lookahead(NamedTuple):
    """What to prefetch: from `distance` bytes past each panel, and `step` further each time."""

    distance: Int = 0
    step: Int = 0


_NO_LOOKAHEAD = Lookahead()


def tile(
    a: list[Ptr], panel: Ptr, depth: Val, t: Tiling, ahead: Lookahead, add_product: AddProduct
) -> dict[tuple[int, int], Var]:
    """A few rows times one panel, in registers: the vector at each row and column."""
    lanes, width = t.lanes(panel.dtype), t.width(panel.dtype)
    columns = range(0, width, lanes)
    totals = {(i, j): Var(val(0, panel.dtype, lanes)) for i in range(len(a)) for j in columns}

    def step(k: Val) -> None:
        right = {j: (panel + k * width + j).load(lanes) for j in columns}
        for i, row in enumerate(a):
            left = row[k].splat(lanes)
            for j in columns:
                totals[i, j].set(add_product(left, right[j], totals[i, j]))

    unrolled = depth - depth % _UNROLL
    fetch = Var(panel.address + ahead.distance)
    with loop(0, unrolled, _UNROLL) as k:
        for offset in range(_UNROLL):
            if offset % PREFETCH_EVERY == 0:
                Ptr.at(fetch).prefetch()
                fetch.set(fetch + ahead.step)
            step(k + offset)
    with loop(unrolled, depth) as k:
        step(k)
    return totals


@cache
def _tile_routine(dtype: DType, t: Tiling, add_product: AddProduct) -> Routine:
    """The tile at every height. It is compiled once, however many kernels use it."""

    def body(
        rows: Val,
        a: Ptr,
        a_pitch: Val,
        panel: Ptr,
        depth: Val,
        c: Ptr,
        c_pitch: Val,
        accumulate: Val,
        distance: Val,
        step: Val,
    ) -> None:
        for height in range(t.rows, 0, -1):
            with when(rows == height):
                left = [a + a_pitch * i for i in range(height)]
                totals = tile(left, panel, depth, t, Lookahead(distance, step), add_product)
                sums = [(c + c_pitch * i + j, total) for (i, j), total in totals.items()]
                with when(accumulate):
                    for place, total in sums:
                        total.set(total + place.load(total.lanes))
                for place, total in sums:
                    place.store(total)
                leave()

    matrix = (PointerTo(dtype), i64)
    parameters: list[Parameter] = [i64, *matrix, *matrix, *matrix, boolean, i64, i64]
    name = f"opweld_tile_{add_product.__name__}_{dtype}_{t.rows}x{t.vectors}"
    return Routine(name, parameters, body=body)


def multiply(
    t: Tiling,
    rows: Int,
    a: Rows,
    panel: Ptr,
    depth: Int,
    c: Rows,
    accumulate: Val | bool = False,
    ahead: Lookahead = _NO_LOOKAHEAD,
    add_product: AddProduct = fma,
) -> None:
    """`c = a @ panel`, or `+=`, for at most one tile's rows."""
    _tile_routine(panel.dtype, t, add_product)(rows, *a, panel, depth, *c, accumulate, *ahead)
