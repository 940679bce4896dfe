"""Convolution with vectors along the rows of each channel's plane, however few the channels are.

A band of the input is first copied to scratch memory, with its padding, and with the pixels that a
stride skips moved to planes of their own. Every tap is then at a fixed offset from its output, so
vectors run straight on from one row to the next, and the sums between rows are thrown away.
"""

import itertools
import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from opweld.dsl.control import choose, loop, when
from opweld.dsl.function import target
from opweld.dsl.layout import Layout, Run
from opweld.dsl.memory import Ptr
from opweld.dsl.routine import WORDS, Parameter, PointerTo, Routine
from opweld.dsl.values import Int, Val, Var, ceil_div, fma, minimum, val, where
from opweld.dsl.view import Point, View, unravel
from opweld.dtypes import DType, f32, f64, i64
from opweld.ir import Shape, Size, sizes
from opweld.kernels.conv.windows import Axis, axes_of, steps_inside
from opweld.kernels.core.formats import Format
from opweld.kernels.core.group import Epilogue
from opweld.kernels.core.registry import ANY_DTYPE, Form, Takes, kernel
from opweld.kernels.core.rows import Rows
from opweld.kernels.core.task import scratch, share, tunable
from opweld.kernels.gemm.blocking import finish_row
from opweld.kernels.loops.copying import as_bits
from opweld.kernels.loops.matrix_copy import Matrix, copy_matrix
from opweld.kernels.loops.nest import count_of
from opweld.opset import packed

_VECTORS = 8  # of one filter's sums in registers, at most
_FEWEST_BANDS = 8  # for threads to share
_MANY_PLANES = 8  # more than the hardware prefetches at once
_LATENCY = 8  # of a multiply-add, in the time that it takes to start one
_FEWEST_PIXELS, _MOST_PIXELS = 192, 2048  # in a band


class _Cut(NamedTuple):
    """A band along one axis. Tap `k` reads copy `k % copies`, from `k // copies * shift` on."""

    axis: Axis
    outputs: Size
    copies: int
    shift: int

    @staticmethod
    def of(axis: Axis, outputs: Size, longest_shift: int) -> "_Cut":
        """Taps that meet the same pixels share a copy, unless they are far apart."""
        common = math.gcd(axis.stride, axis.dilation)
        period, shift = axis.stride // common, axis.dilation // common
        copies = min(period, axis.taps) if shift <= longest_shift else axis.taps
        return _Cut(axis, outputs, copies, shift)

    @property
    def length(self) -> Size:
        return self.outputs + (self.axis.taps - 1) // self.copies * self.shift

    def inside(self, first: Val, copy: Val) -> tuple[Val, Val, Val]:
        """The range of a copy that is not padding, and where in the input that starts."""
        start = self.axis.start(first) + copy * self.axis.dilation
        low, high = steps_inside(start, self.axis.stride, self.length, self.axis.size)
        return low, high, start + low * self.axis.stride


def _cuts(axes: Sequence[Axis], shape: Shape, pixels: int, lanes: int) -> list[_Cut]:
    """A band of about that many outputs: whole rows if they are short, and one plane."""
    *outer, down, along = axes
    height, width = shape[down.number], shape[along.number]
    widest = sizes.round_up(pixels // (1 if height == 1 else min(down.reach, 4)), lanes)
    pieces = sizes.greatest(sizes.ceil_div(width, widest), 1)
    columns = sizes.least(width, sizes.round_up(sizes.ceil_div(width, pieces), lanes))
    row = _Cut.of(along, sizes.greatest(columns, 1), max(sizes.estimate(columns) // 8, 1))
    rows = sizes.clamp(pixels // row.length, 1, sizes.greatest(height, 1))
    if isinstance(height, int) and isinstance(rows, int) and height:
        rows = -(-height // -(-height // rows))  # equal bands
    column = _Cut.of(down, rows, sizes.estimate(rows))
    return [*(_Cut.of(axis, 1, 0) for axis in outer), column, row]


@cache
def _copy_plane(source: DType, dtype: DType, stride: int) -> Routine:
    """Copies every `stride`-th pixel of some rows. `step` is the distance between pixels."""

    def body(x: Ptr, pitch: Val, step: Val, to: Ptr, to_pitch: Val, rows: Val, count: Val) -> None:
        lanes = target().tiling.lanes(dtype)

        def by_vectors() -> None:
            with loop(rows) as i, loop(0, count, lanes) as position:
                j = minimum(position, count - lanes)  # the last overlaps the one before
                pixels = (x + i * pitch + j * stride).load(lanes, lanes, stride)
                (to + i * to_pitch + j).store(pixels.to(dtype))

        def one_by_one() -> None:
            with loop(rows) as i, loop(count) as j:
                to[i * to_pitch + j] = x[i * pitch + j * stride * step].to(dtype)

        choose((step == 1) & (count >= lanes), by_vectors, one_by_one)

    parameters: list[Parameter] = [PointerTo(source), i64, i64, PointerTo(dtype), i64, i64, i64]
    return Routine(f"opweld_plane_{source}_{dtype}_{stride}", parameters, body=body)


def _copy_band(x: View, cuts: Sequence[_Cut], corner: Point, inputs: int, planes: Rows) -> None:
    """Copy all but the padding. `corner` has the first input channel, and the first output."""
    *_, column, row = cuts
    copies = [Run(cut.axis.number, cut.copies) for cut in cuts]
    with loop(count_of(copies)) as number:
        copy, index, ranges = Point(unravel(number, copies)), {0: corner[0], 1: corner[1]}, []
        for cut in cuts:
            n = cut.axis.number
            low, high, index[n] = cut.inside(corner[n], copy[n])
            ranges.append((low, high - low))
        *depths, (top, rows), (left, columns) = ranges
        source, to = x.pointer(index), planes.row(number * inputs) + (top * row.length + left)
        steps = (x.strides[column.axis.number] * column.axis.stride, x.strides[row.axis.number])
        rows = math.prod((count for _, count in depths), start=rows)
        if x.strides[1] == 1 and inputs > 1 and x.dtype is to.dtype:  # channels-last
            bits, step = as_bits(x).dtype, steps[1] * row.axis.stride
            with when(columns > 0), loop(rows) as i:
                pixels = Matrix((source + i * steps[0]).of(bits), 1, step)
                line = Matrix((to + i * row.length).of(bits), planes.pitch, 1)
                copy_matrix(pixels, line, inputs, columns)
            return
        with loop(inputs) as c:
            _copy_plane(x.dtype, to.dtype, row.axis.stride)(
                source + c * x.strides[1], *steps, to + c * planes.pitch, row.length, rows, columns
            )


def _list_offsets(table: Ptr, cuts: Sequence[_Cut], window: Shape, inputs: int, size: Size) -> None:
    """Where in the band the first output finds the input for each weight of a filter."""
    weights = [Run(1, inputs), *(Run(number, taps) for number, taps in enumerate(window, 2))]
    with loop(count_of(weights)) as k:
        tap, plane, within = Point(unravel(k, weights)), val(0), val(0)
        for cut in cuts:
            position = tap[cut.axis.number]
            plane = plane * cut.copies + position % cut.copies
            within = within * cut.length + position // cut.copies * cut.shift
        table[k] = (plane * inputs + tap[1]) * size + within


def _list_fetches(table: Ptr, x: View, filters: Shape, pixels: Size) -> Size:
    """Where in the next band each weight prefetches, in bytes. Returns each part's length."""
    taps = sizes.product(filters[2:])
    part = pixels * x.dtype.bytes // taps
    with loop(filters[1] * taps) as k:
        table[k] = k // taps * (x.strides[1] * x.dtype.bytes) + k % taps * part
    return part


@cache
def _filter_band(dtype: DType, filters: int, vectors: int, prefetches: bool) -> Routine:
    """The sums of a few filters at `count` pixels, and up to a block of vectors more.

    With each weight it may prefetch a line, whose distance from `fetch` follows the `offsets`.
    `fetch` goes on by `step` bytes for each block.
    """

    def body(
        band: Ptr,
        offsets: Ptr,
        depth: Val,
        w: Ptr,
        count: Val,
        to: Ptr,
        pitch: Val,
        fetch: Val,
        step: Val,
    ) -> None:
        ahead = Var(fetch)
        lanes, rows = target().tiling.lanes(dtype), [w + depth * i for i in range(filters)]

        def blocks(start: Int, stop: Val, pixels: int) -> None:
            places = list(itertools.product(range(filters), range(0, pixels, lanes)))
            if filters * lanes <= pixels:  # whichever are fewer stay in registers
                places.sort(key=lambda place: place[1])
            with loop(start, stop, pixels) as first:
                totals, block = {place: Var(val(0, dtype, lanes)) for place in places}, band + first
                with loop(depth) as k:
                    under = block + offsets[k]
                    if prefetches:
                        (Ptr.at(ahead) + (offsets + depth)[k]).prefetch()
                    weight = cache(lambda i: rows[i][k].splat(lanes))
                    vector = cache(lambda j: (under + j).load(lanes))
                    for (i, j), total in totals.items():
                        total.set(fma(vector(j), weight(i), total))
                for (i, j), total in totals.items():
                    (to + first + pitch * i + j).store(total.get())
                ahead.set(ahead + step)

        # The last few vectors are summed one at a time, if that is faster than a whole block.
        rest = count % (vectors * lanes)
        whole = where(ceil_div(rest, lanes) * _LATENCY < filters * vectors, count - rest, count)
        blocks(0, whole, vectors * lanes)
        blocks(whole, count, lanes)

    numbers = PointerTo(dtype)
    parameters: list[Parameter] = [numbers, WORDS, i64, numbers, i64, numbers, *[i64] * 3]
    return Routine(f"opweld_band_{dtype}_{filters}x{vectors}_{prefetches:d}", parameters, body=body)


@kernel(
    packed.planar_conv,
    Form.ANCHOR,
    dtypes=[f32, f64],
    inputs=[ANY_DTYPE, Takes(Format.ND)],
    output=Takes(Format.ND),
)
def planar_conv(out: Epilogue, x: View, w: View, *, groups: int, **geometry: Any) -> None:
    t, dtype, rank = target().tiling, w.dtype, x.rank
    lanes, depth = t.lanes(dtype), sizes.product(w.shape[1:])
    outputs, inputs = sizes.estimate(w.shape[0]) // groups, sizes.estimate(w.shape[1])
    tile = t.with_width(dtype, lanes * (t.wide[1] or t.vectors))
    filters = -(-outputs // -(-outputs // tile.rows))
    vectors = min(tile.rows * tile.vectors // filters, _VECTORS)
    # An axis of one pixel is added, and all such go first, so that a band has two axes.
    axes = [Axis(rank, 1, 1, 1, 1, 0), *axes_of(x, w.shape[2:], **geometry)]
    x, shape = View(x.origin, Layout((*x.shape, 1), (*x.strides, 0))), (*out.shape, 1)
    axes.sort(key=lambda axis: shape[axis.number] != 1)
    phases = math.prod(min(axis.stride, axis.taps) for axis in axes)
    fitting = t.l2_bytes // 2 // dtype.bytes // (inputs * phases + filters)
    fitting = min(fitting, sizes.estimate(sizes.product(shape)) // outputs // _FEWEST_BANDS)
    pixels = tunable("band", min(max(fitting, _FEWEST_PIXELS), _MOST_PIXELS))
    cuts = _cuts(axes, shape, max(sizes.estimate(pixels), 4 * lanes), lanes)
    *_, column, row = cuts
    down, along = column.axis.number, row.axis.number

    def padded(pixels: Size) -> Size:
        """An odd number of cache lines, so that planes do not evict each other."""
        return sizes.round_up(pixels, 32) + 16

    plane = padded(column.length * row.length)
    size = math.prod(cut.copies for cut in cuts) * inputs * plane + vectors * lanes
    band, offsets = Rows(scratch(dtype, size), plane), scratch(i64, 2 * depth)
    pitch = padded(column.outputs * row.length + vectors * lanes)
    sums = Rows(scratch(dtype, filters * pitch), pitch)
    _list_offsets(offsets, cuts, w.shape[2:], inputs, plane)

    prefetches, blocks = inputs >= _MANY_PLANES, sizes.ceil_div(plane, vectors * lanes)
    part = _list_fetches(offsets + depth, x, w.shape, column.copies * row.copies * plane)
    step = sizes.ceil_div(part, sizes.ceil_div(outputs, filters) * blocks)

    def corner_of(unit: Val) -> Point:
        """Its first output, with the group in place of a channel."""
        place = Point(unravel(unit, units))
        return place.moved({c.axis.number: place[c.axis.number] * c.outputs for c in cuts})

    grid = [Run(c.axis.number, sizes.ceil_div(shape[c.axis.number], c.outputs)) for c in cuts]
    units, bands = [Run(0, shape[0]), Run(1, groups), *grid], count_of(grid)
    cycles = sizes.product(shape) * (depth // 2 + out.cost) // lanes
    first, stop = share(count_of(units), cycles=cycles + count_of(units) * size // lanes)
    with loop(first, stop) as unit:
        corner, following = corner_of(unit), corner_of(unit + 1)
        starts = {axis.number: axis.start(following[axis.number]) for axis in axes}
        ahead = x.pointer({0: following[0], 1: following[1] * inputs} | starts).address
        is_padded = any(geometry["before"]) or any(geometry["after"])
        with when((unit == first) | (val(bands) > 1) & is_padded), loop(0, size, lanes) as k:
            (band.first + k).store(val(0, dtype, lanes))
        _copy_band(x, cuts, corner.moved({1: corner[1] * inputs}), inputs, band)
        rows = minimum(shape[down] - corner[down], column.outputs)
        left, right = corner[along], minimum(corner[along] + row.outputs, shape[along])
        count = (rows - 1) * row.length + right - left
        with loop(0, outputs, filters) as done:
            start = minimum(done, outputs - filters)  # the last few overlap those before
            channel = corner[1] * outputs + start
            fetch = ahead + done * part // outputs
            _filter_band(dtype, filters, vectors, prefetches)(
                band.first, offsets, depth, w.origin + channel * depth, count, *sums, fetch, step
            )
            with loop(done - start, filters) as i, loop(rows) as j:
                index = {**corner.index, 1: channel + i, down: corner[down] + j, along: 0}
                line = Point({n: index[n] for n in range(rank)}, along)
                totals = sums.row(i) + j * row.length
                finish_row(out, line, totals, shape[along], lanes, left, right)
