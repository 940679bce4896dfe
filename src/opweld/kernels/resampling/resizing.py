"""Kernels that resize a tensor, or sample it at points."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest

from opweld.dsl.control import choose, loop, vectors
from opweld.dsl.function import target
from opweld.dsl.layout import Layout, Run, merge_axes
from opweld.dsl.values import Int, Val, val
from opweld.dsl.view import Point, View, unravel
from opweld.ir.sizes import Shape, Size, at_most, ceil_div, estimate, product
from opweld.kernels.core.formats import Format
from opweld.kernels.core.group import Epilogue
from opweld.kernels.core.registry import AGNOSTIC, ANY_DTYPE, Form, Takes, kernel
from opweld.kernels.core.task import common, phase
from opweld.kernels.loops.copying import as_bits, copy_view
from opweld.kernels.loops.lines import each_point
from opweld.kernels.loops.nest import count_of
from opweld.kernels.loops.strides import with_usual_strides
from opweld.kernels.resampling.row_taps import mix_rows
from opweld.kernels.resampling.taps import Taps, mix_pixels, mixing_lanes
from opweld.opset import taps
from opweld.opset.views import with_size

_MOST_SHUFFLED = 8  # copies of each element of a vector
_STRIDED_READ = 3  # costs as much as copying this many elements
_FEW_CHANNELS = 4  # which are as fast to read from their planes


@kernel(taps.gather_taps, Form.WHOLE, inputs=[ANY_DTYPE, Takes(Format.ND, dtype="any")])
def gather_taps(out: Epilogue, x: View, *tables: View, axes: tuple[int, ...], **_: object) -> None:
    """Whatever the layout, the sums along the first axis are the inner ones."""
    is_weighted = len(tables) > len(axes)
    x, y = (x, out.view) if is_weighted else (as_bits(x), as_bits(out.view))

    def for_axis(table: View, axis: int) -> View:
        shape, strides = (
            (*with_size((other,) * y.rank, axis, own[1]), own[0])
            for other, own in ((1, table.shape), (0, table.strides))
        )
        return View(table.origin, Layout(shape, strides))

    along = _taps_of(x, axes, list(map(for_axis, tables, axes * 2)))
    order = [axis for axis in y.layout.order if y.shape[axis] != 1 or axis in axes]
    depth = 1 + max(map(order.index, axes))

    def mix(x: View) -> None:
        if order[depth:]:
            with_usual_strides(lambda x: mix_pixels(x, y, along, order[:depth], order[depth:]), x)
        else:
            mix_rows(x, y, along, order)

    _in_order(x, y.layout.order, product(y.shape), mix)


@kernel(
    taps.sample_taps, Form.WHOLE, inputs=[AGNOSTIC, ANY_DTYPE, ANY_DTYPE], output=Takes(Format.ND)
)
def sample_taps(out: Epilogue, x: View, images: View, *tables: View) -> None:
    """The input is seen with the result's axes, and then its own batch and spatial ones."""
    y, spatial = out.view, range(2, x.rank)
    points, channels = y.shape[:-1], y.shape[-1]

    def seen(x: View) -> View:
        return x.transposed((1, 0, *spatial)).broadcast(
            (*points, channels, x.shape[0], *x.shape[2:])
        )

    def for_points(layout: Layout, count: Size, step: Size) -> Layout:
        return Layout((*points, 1, count), (*layout.broadcast(points).strides, 0, step))

    def taps_last(table: View) -> View:
        one = Layout(table.shape[1:], table.strides[1:])
        return View(table.origin, for_points(one, table.shape[0], table.strides[0]))

    image = Taps(y.rank, x.shape[0], View(images.origin, for_points(images.layout, 1, 0)), None)
    along = _taps_of(seen(x), [y.rank + axis - 1 for axis in spatial], list(map(taps_last, tables)))
    reads = product((*y.shape, *(each.number for each in along)))

    def mix(x: View) -> None:
        mix_pixels(seen(x), y, [*along[::-1], image], range(len(points)), [len(points)])

    _in_order(
        x, (0, *spatial, 1), reads * _STRIDED_READ * (estimate(channels) > _FEW_CHANNELS), mix
    )


def _taps_of(x: View, axes: Sequence[int], tables: Sequence[View]) -> list[Taps]:
    each = zip_longest(axes, tables[: len(axes)], tables[len(axes) :])
    return [Taps(axis, x.shape[axis], indices, weights) for axis, indices, weights in each]


def _in_order(x: View, order: Sequence[int], reads: Size, body: Callable[[View], None]) -> None:
    """If `x` lies across the vectors, and has at most `reads` elements, `body` gets a copy."""
    moving = x.layout.moving_axes
    own, wanted = ([axis for axis in each if axis in moving] for each in (x.layout.order, order))
    size = product(x.shape)
    if own[-1:] == wanted[-1:] or reads == 0 or at_most(reads + 1, size):
        body(x)
        return
    alike = View(common(x.dtype, size), Layout.dense(x.shape, order))
    pays = at_most(size, reads) or val(size) <= reads
    with phase():
        choose(pays, lambda: copy_view(x, alike))
    with phase():
        choose(pays, lambda: body(alike), lambda: body(x))


@kernel(taps.repeat_each, Form.WHOLE)
def repeat_each(out: Epilogue, x: View, *, times: Shape) -> None:
    with_usual_strides(partial(_repeat, as_bits(out.view), times), as_bits(x))


def _repeat(y: View, times: Shape, x: View) -> None:
    """Each row of the input is stretched by shuffles, once for each row that it becomes."""
    firsts = Layout(x.shape, tuple(n * stride for n, stride in zip(times, y.strides, strict=True)))
    order = [axis for axis in y.layout.order if y.shape[axis] != 1] or [0]
    runs = merge_axes(x.shape, order, [x.layout, firsts])
    copies = [Run(axis, times[axis]) for axis in order if times[axis] != 1]
    axis, factor = order[-1], times[order[-1]]
    is_shuffled = isinstance(factor, int) and 0 < factor <= _MOST_SHUFFLED and x.shape[axis] != 1
    width = runs.pop().size if is_shuffled else factor
    copies = [run for run in copies if run.axis != axis]
    lanes = mixing_lanes(x.dtype, width, max(4 // x.dtype.bytes // estimate(factor or 1), 1))

    def one_row(row: Point) -> None:
        def stretch(at: Val, count: Int) -> None:
            if is_shuffled:
                assert isinstance(factor, int)
                elements = x.load(row.along(axis, at, lanes, count)).splat(lanes)
                elements = elements.shuffled([i // factor for i in range(lanes * factor)])
                to.store(copy.along(axis, at * factor, lanes * factor, count * factor), elements)
            else:
                to.store(copy.along(axis, at, lanes, count), x.load(row))

        to = View(View(y.origin, firsts).pointer(row.index), y.layout)
        with loop(count_of(copies)) as position:
            copy = Point(unravel(position, copies))
            vectors(width, lanes, stretch)

    row_bytes = width * (factor if is_shuffled else 1) * x.dtype.bytes
    cost = count_of(copies) * (3 * ceil_div(row_bytes, target().tiling.vector_bytes) + 3)
    each_point(runs, cost, one_row)
