"""Matrix multiplication, and the packing of its right operand."""

from collections.abc import Callable, Sequence
from functools import cache

from opweld.dsl.control import leave, loop, vectors, when
from opweld.dsl.function import target
from opweld.dsl.layout import Layout, merge_axes
from opweld.dsl.maths import add_byte_products, add_pair_products
from opweld.dsl.memory import Ptr
from opweld.dsl.routine import Parameter, PointerTo, Routine
from opweld.dsl.values import Int, Val, Var, fma, minimum, val, where
from opweld.dsl.view import Point, View, unravel
from opweld.dtypes import NUMBERS, DType, i16, i32, i64, u8
from opweld.ir import Size
from opweld.ir.sizes import product
from opweld.kernels.core.formats import Format
from opweld.kernels.core.group import Epilogue
from opweld.kernels.core.registry import AGNOSTIC, Form, Takes, kernel
from opweld.kernels.core.rows import Rows
from opweld.kernels.core.task import share
from opweld.kernels.gemm.blocking import Extents, MicroPanel, blocked_product
from opweld.kernels.gemm.tile import AddProduct
from opweld.kernels.loops.copying import transpose_square
from opweld.kernels.loops.nest import count_of
from opweld.opset import packed
from opweld.opset.views import with_size

_LARGEST_SQUARE = 8  # that is transposed in registers
PANELS = Takes(Format.PANELS, dtype="any")  # packed weights, in the compute type


@cache
def _pack_routine(dtype: DType, width: int) -> Routine:
    """The routine that packs one panel of `count` real columns. All kernels share it."""

    def body(
        source: Ptr, row_stride: Val, column_stride: Val, depth: Val, count: Val, panel: Ptr
    ) -> None:
        lanes, done = min(target().tiling.lanes(dtype), _LARGEST_SQUARE), Var(0)
        with when((row_stride == 1) & (count == width)):
            done.set(depth // lanes * lanes)
            with loop(0, done, lanes) as k, loop(0, width, lanes) as j:
                transpose_square(
                    Rows(source + k + j * column_stride, column_stride),
                    Rows(panel + k * width + j, width),
                    lanes,
                )
        with when((column_stride == 1) & (count == width)):
            with loop(done, depth) as k:
                (panel + k * width).store((source + k * row_stride).load(width))
            leave()
        with loop(done, depth) as k:
            row = source + k * row_stride
            (panel + k * width).store(val(0, panel.dtype, width))
            with loop(count) as j:
                panel[k * width + j] = row[j * column_stride]

    parameters: list[Parameter] = [PointerTo(dtype), i64, i64, i64, i64, PointerTo(dtype.computed)]
    return Routine(f"opweld_panel_{dtype}_{width}", parameters, body=body)


def pack_panels(b: View, panels: Ptr, width: int, first: Int, stop: Int) -> None:
    """Write panels `first` to `stop` of a matrix. Columns past its last are zeros."""
    depth, columns = b.shape
    with loop(first * width, stop * width, width) as column:
        count = minimum(columns - column, width)
        _pack_routine(b.dtype, width)(
            b.pointer({1: column}), *b.strides, depth, count, panels + column * depth
        )


@kernel(packed.pack, Form.WHOLE, dtypes=NUMBERS, output=PANELS)
def pack(out: Epilogue, b: View, *, width: int) -> None:
    batch = merge_axes(b.shape, range(b.rank - 2), [b.layout])
    count = out.shape[-3]
    with loop(*share(count_of(batch) * count, cycles=product(out.shape))) as unit:
        matrix, panel = unit // count, unit % count
        panels = out.view.origin + matrix * product(out.shape[-3:])
        pack_panels(b.matrix(unravel(matrix, batch)), panels, width, panel, panel + 1)


def micro_panels_of(
    a: View, batch_axes: Sequence[int], row_axes: Sequence[int], depth_axis: int
) -> Callable[[MicroPanel, Rows], Rows]:
    """A reader of micro-panels of `a`: in place if its rows are contiguous, or else gathered."""
    batch, rows = (merge_axes(a.shape, axes, [a.layout]) for axes in (batch_axes, row_axes))

    def index(part: MicroPanel, i: Int) -> dict[int, Int]:
        return unravel(part.batch, batch) | unravel(part.row + i, rows)

    def gathered(part: MicroPanel, spare: Rows) -> Rows:
        lanes = target().tiling.lanes(a.dtype)
        with loop(part.rows) as i:
            row = Point(index(part, i))

            def move(k: Val, count: Int) -> None:
                loaded = a.load(row.along(depth_axis, part.start + k, lanes, count))
                (spare.row(i) + k).store(loaded.splat(lanes))

            vectors(part.depth, lanes, move)
        return spare

    def in_place_if_adjacent(part: MicroPanel, spare: Rows) -> Rows:
        adjacent = val(a.strides[depth_axis]) == 1
        if a.strides[depth_axis] != 1:
            with when(~adjacent):
                gathered(part, spare)
        own = a.pointer(index(part, 0)) + part.start
        first = Ptr.at(where(adjacent, own.address, spare.first.address), a.dtype)
        pitch = where(adjacent, a.strides[rows[0].axis] if rows else 0, spare.pitch)
        return Rows(first, pitch)

    return in_place_if_adjacent if a.dtype.computed is a.dtype and len(rows) < 2 else gathered


@kernel(
    packed.packed_matmul,
    Form.ANCHOR,
    dtypes=NUMBERS,
    inputs=[AGNOSTIC, PANELS],
)
def matmul(
    out: Epilogue, a: View, panels: View, add_product: AddProduct = fma, *, columns: Size
) -> None:
    *leading, _ = out.shape
    last = len(leading)
    a = a.broadcast((*leading, a.shape[-1]))
    panels = panels.broadcast((*leading[:-1], *panels.shape[-3:]))
    # Axes along which the right operand repeats are just more rows.
    batch_axes = [axis for axis in range(last - 1) if panels.strides[axis] != 0]
    row_axes = [axis for axis in range(last) if axis not in batch_axes]
    batch, rows = (merge_axes(out.shape, axes, out.layouts) for axes in (batch_axes, row_axes))
    matrices = merge_axes(panels.shape, batch_axes, [panels.layout])
    blocked_product(
        out,
        Extents(count_of(batch), count_of(rows), a.shape[-1], columns),
        panels,
        micro_panels_of(a, batch_axes, row_axes, last),
        lambda which: panels.pointer(unravel(which, matrices)),
        lambda which, row: Point(unravel(which, batch) | unravel(row, rows), last),
        add_product,
    )


ADD_DOT = {i16: add_pair_products, u8: add_byte_products}


def as_words(x: View, format: Format) -> View:
    """View dense 8- or 16-bit integers as the i32s that hold them."""
    order = format.order(x.rank)
    shape = with_size(x.shape, order[-1], x.shape[order[-1]] // packed.per_word(x.dtype))
    return View(x.origin.of(i32), Layout.dense(shape, order))


@kernel(
    packed.dot_matmul, Form.ANCHOR, dtypes=[i32], inputs=[Takes(Format.ND, dtype="any"), PANELS]
)
def dot_matmul(out: Epilogue, a: View, panels: View, *, columns: Size) -> None:
    matmul(out, as_words(a, Format.ND), panels, ADD_DOT[a.dtype], columns=columns)
