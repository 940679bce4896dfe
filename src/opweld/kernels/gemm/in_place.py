"""Products of a few rows with a matrix that is read in place, since packing it would cost more.

Vectors run along whichever axis of the matrix is contiguous, which may be known only at run time.
"""

from functools import cache

from opweld.dsl.control import choose, loop, vectors
from opweld.dsl.function import target
from opweld.dsl.memory import CACHE_LINE, Ptr
from opweld.dsl.routine import PointerTo, Routine
from opweld.dsl.values import Int, Val, Var, first_lanes, fma, is_one, maximum, minimum, val, where
from opweld.dtypes import DType, i64
from opweld.kernels.core.rows import Rows
from opweld.kernels.gemm.packing import Matrix, square_lanes

_STREAMS = 4  # rows of the matrix that are read side by side
_BYTES_AHEAD = 4096  # how far to prefetch


def _scaled_rows(rows: Val, a: Rows, b: Matrix, c: Rows) -> None:
    """Add up the matrix's rows, each times an element of `a`, in the same order as the tile."""
    dtype = b.origin.dtype
    lanes = 2 * target().tiling.lanes(dtype)
    with loop(rows) as i, loop(0, b.columns, lanes) as j:
        (c.row(i) + j).store(val(0, c.first.dtype, lanes))
    ahead = (_BYTES_AHEAD // dtype.bytes // maximum(b.columns, 1) + _STREAMS) * b.row_stride

    def add(k: Val, streams: int, stride: Int) -> None:
        def some_columns(j: Val, count: Int) -> None:
            places = [b.at(k + s, 0) + j * stride for s in range(streams)]
            terms = [place.load(lanes, count, stride) for place in places]
            for place in places:
                for line in range(0, lanes, CACHE_LINE // dtype.bytes):
                    (place + ahead + line).prefetch()
            with loop(rows) as i:
                total = (c.row(i) + j).load(lanes)
                for s, term in enumerate(terms):
                    total = fma((a.row(i) + k)[s], term, total)
                (c.row(i) + j).store(total)

        vectors(b.columns, lanes, some_columns)

    whole = where(val(b.column_stride) == 1, val(b.rows) - val(b.rows) % _STREAMS, 0)
    with loop(0, whole, _STREAMS) as k:
        add(k, _STREAMS, 1)
    with loop(whole, b.rows) as k:
        add(k, 1, b.column_stride)


def _totals(sums: list[Val]) -> Val:
    """A vector with the total of each. There are as many as they have lanes."""
    lanes = width = len(sums)
    while (width := width // 2) > 0:
        low = [j - width + lanes if j & width else j for j in range(lanes)]
        high = [j + width for j in low]
        pairs = zip(sums[:width], sums[width:], strict=True)
        sums = [x.interleaved(y, low) + x.interleaved(y, high) for x, y in pairs]
    return sums[0]


def _dot_products(rows: Val, a: Rows, b: Matrix, c: Rows) -> None:
    """Each row of `a` with each column of the matrix, several columns at a time."""
    dtype = b.origin.dtype
    lanes, group = target().tiling.lanes(dtype), square_lanes(dtype)
    with loop(0, b.columns, group) as first, loop(rows) as i:
        columns = [b.at(0, minimum(first + j, b.columns - 1)) for j in range(group)]
        sums = [Var(val(0, c.first.dtype, lanes)) for _ in columns]

        def add(k: Val, count: Int) -> None:
            def load(line: Ptr) -> Val:
                loaded = (line + k).load(lanes, count)
                return loaded if count is lanes else where(first_lanes(count, lanes), loaded, 0)

            left = load(a.row(i))
            for column, total in zip(columns, sums, strict=True):
                total.set(fma(left, load(column), total))
                (column + k + group * b.column_stride).prefetch()

        vectors(b.rows, lanes, add)
        (c.row(i) + first).store(_totals([total.get().fold(Val.__add__, group) for total in sums]))


@cache
def _routine(dtype: DType, *, by_columns: bool) -> Routine:
    multiply = _dot_products if by_columns else _scaled_rows

    def body(rows: Val, a: Ptr, a_pitch: Val, c: Ptr, c_pitch: Val, b: Ptr, *geometry: Val) -> None:
        multiply(rows, Rows(a, a_pitch), Matrix(b, *geometry), Rows(c, c_pitch))

    data = PointerTo(dtype.computed)
    parameters = [i64, data, i64, data, i64, *Matrix.parameters(dtype)]
    return Routine(f"opweld{multiply.__name__}_{dtype}", parameters, body=body)


def multiply_in_place(rows: Int, a: Rows, b: Matrix, c: Rows) -> None:
    """`c = a @ b`. Each row of `c` may be overrun, up to a multiple of two vectors."""

    def call(*, by_columns: bool) -> None:
        _routine(b.origin.dtype, by_columns=by_columns)(rows, *a, *c, *b)

    choose(is_one(b.row_stride), lambda: call(by_columns=True), lambda: call(by_columns=False))
