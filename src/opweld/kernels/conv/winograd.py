"""The kernels of `opset.winograd`. A block of patches is transformed, multiplied and transformed
back within one thread's cache. A patch that fails the accuracy check is convolved directly.

If the last axis is summed directly, a patch is a few slices, each one pixel thick. A slice is
checked and transformed once, and the neighbouring patches that share it overlap in memory.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import NamedTuple

import numpy as np

from opweld.backend.target import MOST_ROWS, Tiling
from opweld.dsl.control import loop, when
from opweld.dsl.layout import Run
from opweld.dsl.memory import CACHE_LINE, Ptr, stack, words
from opweld.dsl.routine import WORDS, Parameter, PointerTo, Routine
from opweld.dsl.values import (
    Int,
    Val,
    Var,
    ceil_div,
    clamp,
    lane_numbers,
    maximum,
    minimum,
    val,
    vector_of,
    where,
)
from opweld.dsl.view import Point, View, unravel
from opweld.dtypes import f32, i64
from opweld.ir import Shape, Size, sizes
from opweld.kernels.conv.windows import addresses_along
from opweld.kernels.conv.winograd_guard import accuracy_check, places_in
from opweld.kernels.conv.winograd_transforms import (
    input_transform,
    output_transform,
    weight_transform,
)
from opweld.kernels.core.formats import Format
from opweld.kernels.core.group import Epilogue
from opweld.kernels.core.registry import Form, Takes, kernel
from opweld.kernels.core.rows import Rows
from opweld.kernels.core.task import scratch, scratch_of_zeros, share, threads, tunable
from opweld.kernels.gemm.blocking import finish_row, streamed_rows, tiling_of
from opweld.kernels.gemm.matmul import PANELS
from opweld.kernels.gemm.tile import (
    PREFETCH_EVERY,
    SEGMENT_WORDS,
    IndirectionBuffer,
    Lookahead,
    multiply,
    tile_suffix,
)
from opweld.kernels.loops.nest import count_of
from opweld.opset import winograd
from opweld.opset.windows import Ints

_MOST_PATCHES, _MOST_COLUMNS = 32, 64  # in a block


class _Axis(NamedTuple):
    """A spatial axis. With dilation, a patch's pixels lie `gap` apart, and patches interleave."""

    number: int
    size: Size  # in the result
    points: int
    side: int  # outputs in a patch
    gap: int
    before: Size

    @property
    def patches(self) -> Run:
        return Run(self.number, winograd.patches_along(self.size, self.side, self.gap))

    def start(self, patch: Val) -> Val:
        return patch * self.side - patch % self.gap * (self.side - 1)

    def outputs_from(self, start: Val) -> Val:
        """How many of a patch's outputs are in the result."""
        return minimum(ceil_div(maximum(self.size - start, 0), self.gap), self.side)


@kernel(winograd.winograd_filters, Form.WHOLE, dtypes=[f32], inputs=[PANELS], output=PANELS)
def filters(out: Epilogue, panels: View, *, points: Ints, window: Ints) -> None:
    _, count, channels, width = out.shape
    with loop(*share(count, cycles=sizes.product(out.shape) // 4)) as panel:
        size = channels * width
        weight_transform(points, window)(
            panels.pointer({1: panel}), size, out.view.pointer({1: panel}), count * size, size
        )


@cache
def _batched_gemm(t: Tiling) -> Routine:
    """A matrix product for each Winograd point: the block's patches times some weight panels.

    `a_rows` has each patch's offset in bytes. Meanwhile it prefetches the `count` lines of `queue`.
    """

    def body(
        points: Val,
        patches: Val,
        channels: Val,
        panels: Val,
        a: Ptr,
        a_plane: Val,
        a_rows: Ptr,
        b: Ptr,
        b_plane: Val,
        c: Ptr,
        c_plane: Val,
        c_pitch: Val,
        queue: Ptr,
        count: Val,
    ) -> None:
        width, micro_panels = t.width(f32), ceil_div(patches, t.rows)
        size = channels * width
        step = ceil_div(PREFETCH_EVERY * width * f32.bytes, maximum(micro_panels, 1))
        batch, fetched = ceil_div(count, maximum(points * panels * micro_panels, 1)), Var(0)
        left = IndirectionBuffer(stack(i64, SEGMENT_WORDS), 1)
        left.table[MOST_ROWS] = channels
        with loop(points) as point, loop(panels) as p, loop(micro_panels) as s:
            with loop(fetched.get(), stop := minimum(fetched + batch, count)) as line:
                Ptr.at(queue[line]).prefetch()
            fetched.set(stop)
            # Each micro-panel prefetches its part of the next weight panel.
            next_point = where(point + 1 < points, b_plane, (1 - points) * b_plane + panels * size)
            following = where(p + 1 < panels, size, next_point - p * size) * f32.bytes
            ahead = Lookahead(following + s * step * (channels // PREFETCH_EVERY), step)
            row, panel = s * t.rows, b + point * b_plane + p * size
            left.table.store((a_rows + row).load(MOST_ROWS) + (a + point * a_plane).address)
            sums = Rows(c + point * c_plane + row * c_pitch + p * width, c_pitch)
            multiply(t, minimum(patches - row, t.rows), left, panel, sums, ahead=ahead)

    planes: list[Parameter] = [PointerTo(f32), i64]
    parameters = [*[i64] * 4, *planes, WORDS, *planes, *planes, i64, WORDS, i64]
    return Routine(f"opweld_winograd_{tile_suffix(f32, t)}", parameters, body=body)


@cache
def _direct_conv(points: Ints, window: Ints, t: Tiling) -> Routine:
    """Direct convolution of one patch with some panels. `table` has its pixels' addresses."""
    sliced = winograd.transformed_window(points, window)
    outputs = places_in(points, tuple(n - k + 1 for n, k in zip(points, sliced, strict=True)))
    slices = [k * math.prod(points) for k in range(window[-1] // sliced[-1])]
    taps = [place + start for place in places_in(points, sliced) for start in slices]

    def body(table: Ptr, channels: Val, panels: Val, b: Ptr, c: Ptr, c_pitch: Val) -> None:
        width, corners, shifts = t.width(f32), words(outputs), words(taps)
        windows = IndirectionBuffer(stack(i64, len(taps) * SEGMENT_WORDS), len(taps))
        with loop(0, len(outputs), t.rows) as row:
            rows = minimum(len(outputs) - row, t.rows)
            with loop(len(taps)) as tap:
                segment = windows.table + tap * SEGMENT_WORDS
                segment[MOST_ROWS] = channels
                with loop(rows) as i:
                    segment[i] = table[corners[row + i] + shifts[tap]]
            with loop(panels) as p:
                sums = Rows(c + row * c_pitch + p * width, c_pitch)
                multiply(t, rows, windows, b + p * channels * (len(taps) * width), sums)

    name = "_".join(map(str, ("opweld_patch", *points, *window, tile_suffix(f32, t))))
    return Routine(name, [WORDS, i64, i64, PointerTo(f32), PointerTo(f32), i64], body=body)


def _list_pixels(table: Ptr, x: View, axes: Sequence[_Axis], corner: Point, blank: Ptr) -> None:
    """Fill `table` with the input addresses of the patch whose first output is at `corner`."""
    *outer, last = sorted(axes, key=lambda axis: axis.points > 1)
    lines = [Run(axis.number, axis.points) for axis in outer]
    along = lane_numbers(last.points) * last.gap + (corner[last.number] - last.before)
    with loop(count_of(lines)) as line:
        step, index, size = Point(unravel(line, lines)), {0: corner[0]}, val(x.shape[last.number])
        for axis in outer:
            index[axis.number] = at = (
                corner[axis.number] + step[axis.number] * axis.gap - axis.before
            )
            size = where((at >= 0) & (at < x.shape[axis.number]), size, 0)
        pixels = addresses_along(x.pointer(index), along, size, x.strides[last.number], blank)
        (table + line * last.points).store(pixels)


@contextmanager
def _outputs(axes: Sequence[_Axis], corner: Point) -> Iterator[tuple[Point, Val]]:
    """Loop over the pixels of a patch that are in the result, each with its number in the patch."""
    with ExitStack() as loops:
        pixel, number = corner, val(0)
        for axis in axes:
            start = corner[axis.number]
            end = minimum(start + axis.side * axis.gap, axis.size)
            at = loops.enter_context(loop(start, end, axis.gap))
            pixel = pixel.moved({axis.number: at})
            number = number * axis.side + (at - start) // axis.gap
        yield pixel, number


class _Prefetches:
    """Cache lines to fetch during the products, when memory is otherwise idle.

    A patch's pixels are too scattered for the hardware prefetcher.
    """

    def __init__(self, axes: Sequence[_Axis], patches: Size, widths: Sequence[Size]) -> None:
        self.axes, self.pixels = axes, list(np.ndindex(*(axis.side for axis in axes)))
        lines = sum(sizes.ceil_div(width * f32.bytes, CACHE_LINE) for width in widths)
        self.queue, self.count = scratch(i64, patches * len(self.pixels) * lines), Var(0)

    def add(self, view: View, corner: Point, first: Int, stop: Int) -> None:
        """Some channels of as many pixels as a patch has outputs."""
        offsets = sum(
            vector_of(steps, i64) * (view.strides[axis.number] * axis.gap * view.dtype.bytes)
            for axis, steps in zip(self.axes, zip(*self.pixels, strict=True), strict=True)
        )
        with loop(first, stop, CACHE_LINE // f32.bytes) as at:
            (self.queue + self.count).store(view.pointer({**corner.index, 1: at}).address + offsets)
            self.count.set(self.count + len(self.pixels))


@kernel(
    winograd.winograd_conv,
    Form.ANCHOR,
    dtypes=[f32],
    inputs=[Takes(Format.NHWC, pitched=True), PANELS, PANELS, Takes(Format.ND)],
    output=Takes(Format.NHWC, pitched=True),
)
def conv(
    out: Epilogue,
    x: View,
    plain: View,
    transformed: View,
    shares: View,
    *,
    points: Ints,
    window: Ints,
    outputs: int,
    dilations: Ints,
    before: Shape,
    after: Shape,
) -> None:
    x = View(x.origin, x.layout.regular(Format.NHWC.order(x.rank)))
    t, (planes, panels, depth, width) = tiling_of(transformed), transformed.shape
    channels, taps = shares.shape[1], winograd.transformed_window(points, window)
    slices = window[-1] // taps[-1]  # in a patch
    axes = [
        _Axis(i + 2, out.shape[i + 2], n, n - taps[i] + 1, dilations[i] if n > 1 else 1, before[i])
        for i, n in enumerate(points)
    ]
    grid, last = [Run(0, out.shape[0]), *(axis.patches for axis in axes)], axes[-1]
    most = sizes.greatest(tunable("patches", _MOST_PATCHES) // t.rows, 1) * t.rows
    widest = sizes.clamp(sizes.ceil_div(tunable("columns", _MOST_COLUMNS), width), 1, panels)
    patches = count_of(grid)
    tiles, fewest = sizes.ceil_div(patches, t.rows), val(sizes.ceil_div(patches, most))
    sharing = clamp(threads(), 1, maximum(fewest, 1))
    blocks = ceil_div(fewest, sharing) * sharing
    for_threads = minimum(ceil_div(threads(), sharing), panels)
    column_blocks = maximum(sizes.ceil_div(panels, widest), for_threads)

    def stack_of_planes(rows: Size, pitch: Size) -> Rows:
        size = sizes.round_up(rows * pitch, 32) + 16  # padded against cache aliasing
        return Rows(scratch(f32, planes * size), size)

    held = most + (slices - 1) * (most // sizes.greatest(last.size, 1) + 2)  # slices in a block
    in_pitch, pitch = sizes.round_up(channels, t.lanes(f32) if slices == 1 else 1), widest * width
    inputs, products = stack_of_planes(held, in_pitch), stack_of_planes(most, pitch)
    sums = Rows(scratch(f32, math.prod(axis.side for axis in axes) * pitch), pitch)
    tables, blank = Rows(scratch(i64, held * planes), planes), scratch_of_zeros(f32, channels)
    # Each patch's row of the products or, if it is summed directly, the complement of its table's.
    slots, offsets, suited = scratch(i64, most), scratch(i64, most + MOST_ROWS), Var(0)
    streamed = streamed_rows(out, 1)
    ahead = _Prefetches(axes, most, [channels, *[pitch] * len(streamed)])

    def corner_of(patch: Val) -> Point:
        place = Point(unravel(patch, grid), 1)
        return place.moved({axis.number: axis.start(place[axis.number]) for axis in axes})

    def transform(start: Val, count: Val) -> None:
        listed, passed = Var(0), Var(0)  # slices: in all, and since the last that failed
        suited.set(0)
        with loop(count) as s:
            corner = corner_of(start + s)
            sides = [axis.outputs_from(corner[axis.number]) for axis in axes]
            with loop(where((s == 0) | (corner[last.number] == 0), 0, slices - 1), slices) as k:
                table, here = tables.row(listed), {last.number: corner[last.number] + k}
                _list_pixels(table, x, axes, corner.moved(here), blank)
                passes = accuracy_check(points, taps)(table, channels, shares.origin, *sides) != 0
                with when(passes):
                    input_transform(points)(table, channels, *inputs.from_column(listed * in_pitch))
                passed.set(where(passes, passed + 1, 0))
                listed.set(listed + 1)
            slots[s] = where(passed >= slices, suited, ~(listed - slices))
            offsets[suited] = (listed - slices) * (in_pitch * f32.bytes)
            suited.set(suited + (passed >= slices).to(i64))

    cycles = patches * planes * depth * panels * t.vectors
    first, stop = share(blocks * column_blocks, cycles=cycles)
    with loop(first, stop) as unit:
        start, following = ((unit // column_blocks + i) * tiles // blocks * t.rows for i in (0, 1))
        block, count = unit % column_blocks, minimum(following, patches) - start
        low, high = ((block + i) * panels // column_blocks for i in (0, 1))
        column, end = low * width, minimum(high * width, outputs)
        with when((unit == first) | (block == 0)):
            transform(start, count)
        ahead.count.set(0)
        with loop(count) as s:
            for view in streamed:
                ahead.add(view, corner_of(start + s), column, end)
            with when(block == column_blocks - 1):  # what the next block is the first to read
                corner = corner_of(following + s)
                ends = zip(axes, window, strict=True)
                fresh = {a.number: corner[a.number] + (n - 1) * a.gap - a.before for a, n in ends}
                ahead.add(x, corner.moved(fresh), 0, channels)
        right = Rows(transformed.pointer({1: low}), transformed.strides[0])
        operands = (*inputs, offsets, *right, *products, pitch)
        _batched_gemm(t)(planes, suited, depth, high - low, *operands, ahead.queue, ahead.count)
        with loop(count) as s:
            with when(slots[s] >= 0):
                patch = products.from_column(slots[s] * pitch)
                output_transform(points, taps)(*patch, *sums, end - column)
            with when(slots[s] < 0):
                some = (high - low, plain.pointer({1: low}))
                _direct_conv(points, window, t)(tables.row(~slots[s]), channels, *some, *sums)
            with _outputs(axes, corner_of(start + s)) as (pixel, number):
                finish_row(out, pixel, sums.row(number), outputs, t.lanes(f32), column, end)
