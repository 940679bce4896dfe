"""Matrix multiplication, and the packing of its right operand."""

from collections.abc import Sequence

from opweld.dsl.control import choose, loop, vectors, when
from opweld.dsl.function import target
from opweld.dsl.functions import add_pair_products
from opweld.dsl.layout import Layout, merge_axes
from opweld.dsl.memory import Ptr
from opweld.dsl.values import Int, Val, Var, fma, is_one, minimum, transposed, val, where
from opweld.dsl.view import Point, View, unravel
from opweld.dtypes import NUMBERS, i16, i32
from opweld.ir import Size
from opweld.ir.sizes import product
from opweld.kernels.formats import Format
from opweld.kernels.group import Formula
from opweld.kernels.nest import count_of
from opweld.kernels.product import Extents, Left, Strip, blocked_product
from opweld.kernels.registry import AGNOSTIC, Form, Takes, kernel
from opweld.kernels.task import share
from opweld.kernels.tile import AddProduct, Rows
from opweld.opset import packed
from opweld.opset.views import with_size

_LARGEST_SQUARE = 8  # that is transposed in registers
PANELS = Takes(Format.PANELS, dtype="any")  # they hold the computed type


def pack_panels(b: View, panels: Ptr, width: int, first: Int, stop: Int) -> None:
    """Write panels `first` to `stop` of a matrix. Columns past its last are zeros."""
    depth, columns = b.shape
    lanes = min(target().tiling.lanes(b.dtype), _LARGEST_SQUARE)

    def one(column: Val, count: Int) -> None:
        panel, done = panels + column * depth, Var(0)

        def by_squares() -> None:
            done.set(depth // lanes * lanes)
            with loop(0, done, lanes) as k, loop(0, width, lanes) as j:
                corner = b.pointer({0: k, 1: column + j})
                square = [(corner + i * b.strides[1]).load(lanes) for i in range(lanes)]
                for i, row in enumerate(transposed(square)):
                    (panel + (k + i) * width + j).store(row)

        if count is width:
            choose(is_one(b.strides[0]), by_squares)
        with loop(done, depth) as k:
            point = Point({0: k}).along(1, column, width, count)
            (panel + k * width).store(where(point.mask, b.load(point), 0))

    vectors(columns, width, one, first * width, minimum(stop * width, columns))


@kernel(packed.pack, Form.WHOLE, dtypes=NUMBERS, output=PANELS)
def pack(out: Formula, b: View, *, width: int) -> None:
    batch = merge_axes(b.shape, range(b.rank - 2), [b.layout])
    count = out.shape[-3]
    with loop(*share(count_of(batch) * count, cycles=product(out.shape))) as unit:
        matrix, panel = unit // count, unit % count
        panels = out.view.origin + matrix * product(out.shape[-3:])
        pack_panels(b.matrix(unravel(matrix, batch)), panels, width, panel, panel + 1)


def strips_of(a: View, batch_axes: Sequence[int], row_axes: Sequence[int], depth_axis: int) -> Left:
    """Strips of a tensor: in place if the tile can read them so, and otherwise gathered."""
    batch, rows = (merge_axes(a.shape, axes, [a.layout]) for axes in (batch_axes, row_axes))

    def index(part: Strip, i: Int) -> dict[int, Int]:
        return unravel(part.batch, batch) | unravel(part.row + i, rows)

    def gathered(part: Strip, spare: Rows) -> Rows:
        lanes = target().tiling.lanes(a.dtype)
        with loop(part.rows) as i:
            row = Point(index(part, i))

            def move(k: Val, count: Int) -> None:
                loaded = a.load(row.along(depth_axis, part.start + k, lanes, count))
                (spare.row(i) + k).store(loaded.splat(lanes))

            vectors(part.depth, lanes, move)
        return spare

    def in_place_if_adjacent(part: Strip, spare: Rows) -> Rows:
        adjacent = val(a.strides[depth_axis]) == 1
        if a.strides[depth_axis] != 1:
            with when(~adjacent):
                gathered(part, spare)
        own = a.pointer(index(part, 0)) + part.start
        first = Ptr.at(where(adjacent, own.address, spare.first.address), a.dtype)
        return Rows(first, where(adjacent, a.strides[rows[0].axis] if rows else 0, spare.pitch))

    return in_place_if_adjacent if a.dtype.computed is a.dtype and len(rows) < 2 else gathered


@kernel(
    packed.packed_matmul,
    Form.ANCHOR,
    dtypes=NUMBERS,
    inputs=[AGNOSTIC, PANELS],
)
def matmul(
    out: Formula, a: View, panels: View, add_product: AddProduct = fma, *, columns: Size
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
        strips_of(a, batch_axes, row_axes, last),
        lambda which: panels.pointer(unravel(which, matrices)),
        lambda which, row: Point(unravel(which, batch) | unravel(row, rows), last),
        add_product,
    )


def in_pairs(x: View, format: Format) -> View:
    """Dense i16 elements as half as many i32s."""
    order = format.order(x.rank)
    shape = with_size(x.shape, order[-1], x.shape[order[-1]] // 2)
    return View(x.origin.of(i32), Layout.dense(shape, order))


@kernel(
    packed.paired_matmul, Form.ANCHOR, dtypes=[i32], inputs=[Takes(Format.ND, dtype=i16), PANELS]
)
def paired_matmul(out: Formula, a: View, panels: View, *, columns: Size) -> None:
    matmul(out, in_pairs(a, Format.ND), panels, add_pair_products, columns=columns)
