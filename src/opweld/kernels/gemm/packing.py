"""Arranging operands as the tile reads them: the right in panels, and the left in rows."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

from opweld.dsl.control import choose, leave, loop, vectors, when
from opweld.dsl.function import target
from opweld.dsl.layout import merge_axes
from opweld.dsl.memory import CACHE_LINE, Ptr, by_stride
from opweld.dsl.routine import Parameter, PointerTo, Routine
from opweld.dsl.values import Int, Val, Var, first_lanes, minimum, transposed, val, where
from opweld.dsl.view import View, unravel
from opweld.dtypes import DType, boolean, i64, u16
from opweld.kernels.core.rows import Rows
from opweld.kernels.gemm.blocking import MicroPanel

LARGEST_SQUARE = 8  # that is transposed in registers
_ROWS_AHEAD = 12  # how far to prefetch: hardware does not follow long strides


class Matrix(NamedTuple):
    """A matrix in memory, as routines take one."""

    origin: Ptr
    row_stride: Int
    column_stride: Int
    rows: Int
    columns: Int

    @staticmethod
    def of(view: View) -> "Matrix":
        return Matrix(view.origin, *view.strides, *view.shape)

    @staticmethod
    def parameters(dtype: DType) -> list[Parameter]:
        return [PointerTo(dtype), i64, i64, i64, i64]

    def at(self, row: Int, column: Int) -> Ptr:
        return self.origin + val(row) * self.row_stride + val(column) * self.column_stride


def square_lanes(dtype: DType) -> int:
    return min(target().tiling.lanes(dtype), LARGEST_SQUARE)


@cache
def _pack_routine(dtype: DType, width: int) -> Routine:
    """The routine that packs a matrix into panels. All kernels share it."""

    def body(panels: Ptr, origin: Ptr, *geometry: Val) -> None:
        b, lanes = Matrix(origin, *geometry), square_lanes(dtype)
        depth, columns = val(b.rows), val(b.columns)
        whole, done = columns - columns % width, Var(0)
        with when(val(b.column_stride) == 1):
            with loop(depth) as k:
                row = b.at(k, 0)
                with loop(0, whole, width) as j:
                    for line in range(0, width, CACHE_LINE // dtype.bytes):
                        (row + j + _ROWS_AHEAD * b.row_stride + line).prefetch()
                    (panels + j * depth + k * width).store((row + j).load(width))
                with when(whole < columns), loop(0, width, lanes) as j:
                    count = columns - whole - j
                    kept = where(first_lanes(count, lanes), (row + whole + j).load(lanes, count), 0)
                    (panels + whole * depth + k * width + j).store(kept)
            leave()
        with loop(0, columns, width) as column, loop(0, width, lanes) as j:
            to, count = panels + column * depth + j, columns - column - j
            # Past the last column, that one is read again, and then cleared.
            lines = [b.at(0, minimum(column + j + i, columns - 1)) for i in range(lanes)]

            def store(k: Val, row: Val) -> None:
                (to + k * width).store(where(first_lanes(count, lanes), row, 0))

            with when(val(b.row_stride) == 1):
                done.set(depth - depth % lanes)
                with loop(0, done, lanes) as k:
                    for source in lines:
                        (source + k + lanes * b.column_stride).prefetch()
                    for i, items in enumerate(transposed([(x + k).load(lanes) for x in lines])):
                        store(k + i, items)
            with loop(done, depth) as k:
                items = val(0, panels.dtype, lanes)
                for i, source in enumerate(lines):
                    items = items.with_lane(i, source[k * b.row_stride])
                store(k, items)

    parameters = [PointerTo(dtype.computed), *Matrix.parameters(dtype)]
    return Routine(f"opweld_panels_{dtype}_{width}", parameters, body=body)


def pack_matrix(b: Matrix, panels: Ptr, width: int) -> None:
    """Columns past its last are zeros. The panels have its dtype, or the computed one."""
    if panels.dtype is not panels.dtype.computed:
        panels, b = panels.of(u16), b._replace(origin=b.origin.of(u16))
    _pack_routine(b.origin.dtype, width)(panels, *b)


def pack_panels(b: View, panels: Ptr, width: int, first: Int, stop: Int) -> None:
    """Write panels `first` to `stop` of a matrix."""
    whole, column = Matrix.of(b), val(first) * width
    count = minimum(whole.columns, val(stop) * width) - column
    with when(count > 0):
        part = whole._replace(origin=whole.at(0, column), columns=count)
        pack_matrix(part, panels + column * whole.rows, width)


@cache
def _gather_routine(dtype: DType) -> Routine:
    """The routine that copies a few rows, in the computed type. It may overrun each by a vector."""

    def body(to: Ptr, pitch: Val, origin: Ptr, *geometry: Val) -> None:
        a, lanes, done = Matrix(origin, *geometry), square_lanes(dtype), Var(0)
        copies = Rows(to, pitch)
        with when((val(a.row_stride) == 1) & (val(a.column_stride) != 1)):
            done.set(val(a.columns) - val(a.columns) % lanes)
            with loop(0, a.rows, lanes) as top, loop(0, done, lanes) as k:
                count = val(a.rows) - top
                for j in range(lanes):
                    a.at(top, k + j + 2 * lanes).prefetch()
                square = [a.at(top, k + j).load(lanes, count) for j in range(lanes)]
                for i, row in reversed(list(enumerate(transposed(square)))):
                    (copies.row(top + minimum(i, count - 1)) + k).store(row)

        def by_rows(stride: Int) -> None:
            wide = target().tiling.lanes(dtype) if isinstance(stride, int) else lanes
            with loop(a.rows) as i:
                source, copy = a.at(i, 0), copies.row(i)

                def move(k: Val, count: Int) -> None:
                    (copy + k).store((source + k * stride).load(wide, count, stride))

                vectors(a.columns, wide, move, done.get())

        by_stride(a.column_stride, by_rows)

    parameters = [PointerTo(dtype.computed), i64, *Matrix.parameters(dtype)]
    return Routine(f"opweld_rows_{dtype}", parameters, body=body)


def micro_panels_of(
    a: View, batch_axes: Sequence[int], row_axes: Sequence[int], depth_axis: int
) -> Callable[[MicroPanel, Rows], Rows]:
    """A reader of micro-panels of `a`: in place if its rows are contiguous, or else gathered."""
    batch, rows = (merge_axes(a.shape, axes, [a.layout]) for axes in (batch_axes, row_axes))
    step, gather = (
        1 if a.shape[depth_axis] == 1 else a.strides[depth_axis],
        _gather_routine(a.dtype),
    )

    def read(part: MicroPanel, spare: Rows) -> Rows:
        corner = a.pointer(unravel(part.batch, batch) | {depth_axis: part.start})

        def offset(i: Int) -> Val:
            index = unravel(part.row + i, rows)
            return sum((val(at) * a.strides[axis] for axis, at in index.items()), val(0))

        first, is_even = offset(0), Var(val(True, boolean))
        pitch = offset(1) - first
        own = Rows(corner + first, pitch)
        if len(rows) > 1:  # strides that are known only now may still space the rows evenly
            with loop(2, part.rows) as i:
                is_even.set(is_even & (offset(i) == first + i * pitch))
        elif step == 1 and a.dtype.computed is a.dtype:
            return own

        def together() -> None:
            gather(*spare, *own, step, part.rows, part.depth)

        def one_by_one() -> None:
            with loop(part.rows) as i:
                gather(spare.row(i), 0, corner + offset(i), 0, step, 1, part.depth)

        usable = is_even & (val(step) == 1) & val(a.dtype.computed is a.dtype, boolean)
        with when(~usable):
            choose(is_even if len(rows) > 1 else True, together, one_by_one)
        address = where(usable, own.first.address, spare.first.address)
        return Rows(Ptr.at(address, a.dtype.computed), where(usable, pitch, spare.pitch))

    return read
