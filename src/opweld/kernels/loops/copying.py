"""Copying between layouts, by blocks of two axes that stay in the cache."""

from collections.abc import Sequence

from opweld.dsl.control import choose, loop
from opweld.dsl.function import target
from opweld.dsl.layout import Layout, Run, merge_axes
from opweld.dsl.memory import SHUFFLED_STRIDES
from opweld.dsl.shuffles import picked
from opweld.dsl.values import Int, Val, minimum, val
from opweld.dsl.view import Point, View, unravel
from opweld.dtypes import DType, u8, u16, u32, u64
from opweld.ir.sizes import at_most, ceil_div, estimate, product
from opweld.kernels.core.task import share
from opweld.kernels.loops.matrix_copy import Matrix, copy_matrix, overlapping
from opweld.kernels.loops.nest import count_of, sweep
from opweld.kernels.loops.strides import with_usual_strides

_BLOCK_BYTES = 1 << 14
_SIDE = 64  # of a block that is transposed
_FEW = 4  # columns that are interleaved in registers
_WORTH_A_CALL = 64  # elements


def copy_view(source: View, destination: View) -> None:
    source, destination = as_bits(source), as_bits(destination)
    if at_most(product(source.shape), _WORTH_A_CALL):
        runs, lanes = _runs(source, destination), target().tiling.lanes(source.dtype)
        sweep(runs, lanes, 4, lambda point: destination.store(point, source.load(point)))
    else:
        with_usual_strides(_copy_blocks, source, destination)


def as_bits(x: View) -> View:
    """As unsigned integers. An element of two words becomes a last axis."""
    if x.dtype.bytes <= 8:
        return View(x.origin.of({1: u8, 2: u16, 4: u32, 8: u64}[x.dtype.bytes]), x.layout)
    return View(x.origin.of(u64), Layout((*x.shape, 2), (*(2 * n for n in x.strides), 1)))


def _runs(source: View, destination: View) -> list[Run]:
    return merge_axes(source.shape, destination.layout.order, [source.layout, destination.layout])


def _copy_blocks(source: View, destination: View) -> None:
    """A block's columns are the axis that is innermost in the destination."""
    *others, columns = _runs(source, destination)
    rows, is_transposed = _rows(source, others, columns)
    height, width = _block_shape(rows, columns, _BLOCK_BYTES // source.dtype.bytes, is_transposed)
    sides = {rows.axis: height, columns.axis: width}
    others.sort(key=lambda run: is_transposed and run == rows)
    blocks = [Run(axis, ceil_div(size, sides.get(axis, 1))) for axis, size in (*others, columns)]
    cycles = product(source.shape) * source.dtype.bytes // (4 if is_transposed else 8)
    with loop(*share(count_of(blocks), cycles=cycles)) as unit:
        corner = Point(
            {axis: val(i) * sides.get(axis, 1) for axis, i in unravel(unit, blocks).items()}
        )
        read, written = (
            Matrix(x.pointer(corner.index), (*x.strides, 0)[rows.axis], x.strides[columns.axis])
            for x in (source, destination)
        )
        counts = (
            size if at_most(size, sides[axis]) else minimum(size - corner[axis], sides[axis])
            for axis, size in (rows, columns)
        )
        _copy_block(read, written, *counts)


def _rows(source: View, others: Sequence[Run], columns: Run) -> tuple[Run, bool]:
    """The other axis of a block, and whether the source is nearer to contiguous along it."""

    def stride(run: Run) -> int:
        return abs(estimate(source.strides[run.axis]))

    nearest = min(filter(stride, others), key=stride, default=columns)
    if stride(nearest) < stride(columns):
        return nearest, True
    by_size = max(
        reversed(others),
        key=lambda run: min(estimate(run.size * columns.size), _WORTH_A_CALL),
        default=Run(source.rank, 1),
    )
    return by_size, False


def _block_shape(rows: Run, columns: Run, area: int, is_transposed: bool) -> tuple[int, int]:
    """A transposed block is nearly square, unless one side is known to be short."""
    if not is_transposed:
        return area // min(max(estimate(columns.size), 1), area), area
    tall, wide = (max(n, 1) if isinstance(n, int) else _SIDE for n in (rows.size, columns.size))
    width = area // tall // _SIDE * _SIDE if tall <= _SIDE // 2 else _SIDE
    return max(area // min(wide, width) // _SIDE, 1) * _SIDE, width


def _copy_block(source: Matrix, to: Matrix, rows: Int, columns: Int) -> None:
    """Shuffles that depend on a size or a stride are emitted here. The rest is a call."""
    lanes = _shuffled_lanes(to.first.dtype)
    pitch, step, to_pitch, to_step, count = (
        n if isinstance(n, int) else None for n in (*source[1:], *to[1:], columns)
    )

    def interleave(row: Val) -> None:
        assert count is not None
        vectors = [source.at(row, j).load(lanes) for j in range(count)]
        for start in range(0, count * lanes, lanes):
            picks = [i % count * lanes + i // count for i in range(start, start + lanes)]
            (to.at(row, 0) + start).store(picked(vectors, picks))

    def gather_rows() -> None:
        def gather(j: Val) -> None:
            to.at(i, j).store(source.at(i, j).load(lanes, stride=source.step))

        with loop(rows) as i:
            overlapping(columns, lanes, gather)

    def call() -> None:
        copy_matrix(source, to, rows, columns)

    if pitch == to_step == 1 and count and to_pitch == count <= _FEW:
        choose(val(rows) >= lanes, lambda: overlapping(rows, lanes, interleave), call)
    elif to_step == 1 and step in (0, *SHUFFLED_STRIDES):
        choose(val(columns) >= lanes, gather_rows, call)
    else:
        call()


def _shuffled_lanes(dtype: DType) -> int:
    """Small elements are slow to move between the halves of a wide vector."""
    return (16 if dtype.bytes < 4 else target().tiling.vector_bytes) // dtype.bytes
