"""The routines that copy a block of a matrix with any strides. All copies share them.

They move bits, so there is one for each size of element.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

from opweld.dsl.control import choose, leave, loop, when
from opweld.dsl.function import target
from opweld.dsl.memory import Ptr
from opweld.dsl.routine import BYTES, Parameter, PointerTo, Routine, routine
from opweld.dsl.values import Int, Val, minimum, val, where
from opweld.dtypes import DType, i64, u8

_LANE_BYTES = 16  # shuffles are cheapest within this much of a vector
_SAME_SETS = 2048  # bytes: lines that lie multiples of this apart share few sets of the L1 cache


class Matrix(NamedTuple):
    """Rows that are `pitch` apart, of elements that are `step` apart."""

    first: Ptr
    pitch: Int
    step: Int

    def at(self, row: Int, column: Int) -> Ptr:
        return self.first + val(row) * self.pitch + val(column) * self.step


def copy_matrix(source: Matrix, to: Matrix, rows: Int, columns: Int) -> None:
    """Neither size may be 0."""
    if all(isinstance(each.step, int) and each.step == 1 for each in (source, to)):
        _copy_contiguous(source, to, rows, columns)
    else:
        _copy_strided(source.first.dtype)(*source, *to, rows, columns)


def overlapping(size: Int, width: int, body: Callable[[Val], None]) -> None:
    """Cover `size` with steps of `width`, which it must reach. The last overlaps the one before."""
    with loop(0, size, width) as position:
        body(minimum(position, val(size) - width))


def _copy_contiguous(source: Matrix, to: Matrix, rows: Int, columns: Int) -> None:
    pitch, to_pitch, length = (
        val(n) * to.first.dtype.bytes for n in (source.pitch, to.pitch, columns)
    )
    copy_rows(source.first.of(u8), pitch, to.first.of(u8), to_pitch, rows, length)


@routine(BYTES, i64, BYTES, i64, i64, i64)
def copy_rows(source: Ptr, pitch: Val, to: Ptr, to_pitch: Val, rows: Val, length: Val) -> None:
    """With the widest moves that fit in a row. The last of a row overlaps the one before."""
    widest = 2 * target().tiling.vector_bytes
    for width in (widest >> i for i in range(widest.bit_length())):
        with when(length >= width):
            with loop(rows) as i:
                row, to_row, last = source + i * pitch, to + i * to_pitch, length - width
                if width == widest:
                    with loop(0, last, width) as j:
                        (to_row + j).store((row + j).load(width))
                else:
                    to_row.store(row.load(width))
                (to_row + last).store((row + last).load(width))
            leave()


@cache
def _copy_strided(dtype: DType) -> Routine:
    def body(
        first: Ptr, pitch: Val, step: Val, to: Ptr, to_pitch: Val, to_step: Val, *sizes: Val
    ) -> None:
        rows, columns = sizes
        source, destination = Matrix(first, pitch, step), Matrix(to, to_pitch, to_step)
        with when((step == 1) & (to_step == 1)):
            _copy_contiguous(source, destination, rows, columns)
            leave()
        height = _LANE_BYTES // dtype.bytes
        widest = max(min(target().tiling.vector_bytes // dtype.bytes, 16), height)
        for width in dict.fromkeys((widest, height)):
            with when((pitch == 1) & (to_step == 1) & (rows >= height) & (columns >= width)):
                _transpose(Matrix(first, 1, step), Matrix(to, to_pitch, 1), rows, columns, width)
                leave()
        _one_by_one(source, destination, rows, columns)

    matrix: list[Parameter] = [PointerTo(dtype), i64, i64]
    return Routine(f"opweld_copy_strided_{dtype}", [*matrix, *matrix, i64, i64], body=body)


def _transpose(source: Matrix, to: Matrix, rows: Val, columns: Val, width: int) -> None:
    """From contiguous columns to contiguous rows, by tiles in registers.

    Each 16 bytes of the vectors hold a square of their own. Zipping the first half of the vectors
    with the second, once for each bit of the square's side, transposes all the squares.
    """
    side = _LANE_BYTES // source.first.dtype.bytes
    low = [j - j % side + j % side // 2 + j % 2 * width for j in range(width)]
    zips = (low, [j + side // 2 for j in low])

    def joined(row: Val, column: Val, count: int) -> Val:
        if count == side:
            return source.at(row, column).load(side)
        first, second = (joined(row, column + k, count // 2) for k in (0, count // 2))
        return first.interleaved(second, range(count))

    def tile(row: Val, column: Val) -> None:
        vectors = [joined(row, column + k, width) for k in range(side)]
        for _ in range(side.bit_length() - 1):
            pairs = zip(vectors, vectors[side // 2 :], strict=False)
            vectors = [a.interleaved(b, picks) for a, b in pairs for picks in zips]
        for k, vector in enumerate(vectors):
            to.at(row + k, column).store(vector)

    def collide(pitch: Int) -> Val:
        return val(pitch) * to.first.dtype.bytes % _SAME_SETS == 0

    # Going down the columns reads few lines at a time, but writes to many.
    across = collide(to.pitch) & ~collide(source.step)
    choose(
        across,
        lambda: overlapping(rows, side, lambda i: overlapping(columns, width, partial(tile, i))),
        lambda: overlapping(
            columns, width, lambda j: overlapping(rows, side, lambda i: tile(i, j))
        ),
    )


def _one_by_one(source: Matrix, to: Matrix, rows: Val, columns: Val) -> None:
    """The inner loop runs along the longer side."""
    is_tall = rows > columns

    def turned(x: Matrix) -> Matrix:
        return Matrix(x.first, where(is_tall, x.step, x.pitch), where(is_tall, x.pitch, x.step))

    source, to = turned(source), turned(to)
    with loop(minimum(rows, columns)) as i, loop(where(is_tall, rows, columns)) as j:
        to.at(i, j).store(source.at(i, j).load())
