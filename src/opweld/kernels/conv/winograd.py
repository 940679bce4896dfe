"""The kernels of `opset.winograd`. A block of patches is transformed, multiplied and transformed
back within one thread's cache. A patch that fails the accuracy check is convolved directly.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import NamedTuple

from opweld.backend.target import MOST_ROWS, Tiling
from opweld.dsl.control import loop, when
from opweld.dsl.layout import Layout, Run
from opweld.dsl.memory import Ptr, stack, words
from opweld.dsl.routine import WORDS, Parameter, PointerTo, Routine
from opweld.dsl.values import Val, Var, ceil_div, clamp, lane_numbers, maximum, minimum, val, where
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
from opweld.kernels.core.task import scratch, scratch_of_zeros, share, threads
from opweld.kernels.gemm.blocking import finish_row, streamed_rows, tiling_of
from opweld.kernels.gemm.matmul import PANELS
from opweld.kernels.gemm.tile import (
    CACHE_LINE,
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
        return Run(self.number, sizes.ceil_div(self.size, self.side * self.gap) * self.gap)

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
    """A matrix product for each Winograd point: the block's patches times some weight panels."""

    def body(
        points: Val,
        patches: Val,
        channels: Val,
        panels: Val,
        a: Ptr,
        a_plane: Val,
        a_pitch: Val,
        b: Ptr,
        b_plane: Val,
        c: Ptr,
        c_plane: Val,
        c_pitch: Val,
    ) -> None:
        width, micro_panels = t.width(f32), ceil_div(patches, t.rows)
        size = channels * width
        step = ceil_div(PREFETCH_EVERY * width * f32.bytes, maximum(micro_panels, 1))
        with loop(points) as point, loop(panels) as p, loop(micro_panels) as s:
            # Each micro-panel prefetches its part of the next weight panel.
            next_point = where(point + 1 < points, b_plane, (1 - points) * b_plane + panels * size)
            following = where(p + 1 < panels, size, next_point - p * size) * f32.bytes
            ahead = Lookahead(following + s * step * (channels // PREFETCH_EVERY), step)
            row, panel = s * t.rows, b + point * b_plane + p * size
            left = IndirectionBuffer.of(
                Rows(a + point * a_plane + row * a_pitch, a_pitch), channels
            )
            sums = Rows(c + point * c_plane + row * c_pitch + p * width, c_pitch)
            multiply(t, minimum(patches - row, t.rows), left, panel, sums, ahead=ahead)

    planes: list[Parameter] = [PointerTo(f32), i64, i64]
    parameters = [*[i64] * 4, *planes, *planes[:2], *planes]
    return Routine(f"opweld_winograd_{tile_suffix(f32, t)}", parameters, body=body)


@cache
def _direct_conv(points: Ints, window: Ints, t: Tiling) -> Routine:
    """Direct convolution of one patch with some panels. `table` has its pixels' addresses."""
    sides = tuple(n - taps + 1 for n, taps in zip(points, window, strict=True))
    outputs, taps = places_in(points, sides), places_in(points, window)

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


def _prefetch_for_epilogue(
    out: Epilogue, axes: Sequence[_Axis], corner: Point, first: Val, stop: Val
) -> None:
    """The epilogue's accesses are too scattered for the hardware prefetcher."""
    with _outputs(axes, corner) as (pixel, _), loop(first, stop, CACHE_LINE // f32.bytes) as at:
        for view in streamed_rows(out, 1):
            view.pointer({**pixel.index, 1: at}).prefetch()


@kernel(
    winograd.winograd_conv,
    Form.ANCHOR,
    dtypes=[f32],
    inputs=[Takes(Format.NHWC), PANELS, PANELS, Takes(Format.ND)],
    output=Takes(Format.NHWC),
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
    x = View(x.origin, Layout.dense(x.shape, Format.NHWC.order(x.rank)))
    t, (planes, panels, channels, width) = tiling_of(transformed), transformed.shape
    axes = [
        _Axis(
            i + 2, out.shape[i + 2], n, n - window[i] + 1, dilations[i] if n > 1 else 1, before[i]
        )
        for i, n in enumerate(points)
    ]
    grid = [Run(0, out.shape[0]), *(axis.patches for axis in axes)]
    patches, widest = count_of(grid), sizes.least(sizes.ceil_div(_MOST_COLUMNS, width), panels)
    fewest = val(sizes.ceil_div(patches, _MOST_PATCHES))
    sharing = clamp(threads(), 1, maximum(fewest, 1))
    blocks = ceil_div(fewest, sharing) * sharing
    for_threads = minimum(ceil_div(threads(), sharing), panels)
    column_blocks = maximum(sizes.ceil_div(panels, widest), for_threads)

    def stack_of_planes(pitch: Size) -> Rows:
        size = sizes.round_up(_MOST_PATCHES * pitch, 32) + 16  # padded against cache aliasing
        return Rows(scratch(f32, planes * size), size)

    in_pitch, pitch = sizes.round_up(channels, t.lanes(f32)), widest * width
    inputs, products = stack_of_planes(in_pitch), stack_of_planes(pitch)
    sums = Rows(scratch(f32, math.prod(axis.side for axis in axes) * pitch), pitch)
    tables = Rows(scratch(i64, _MOST_PATCHES * planes), planes)
    blank = scratch_of_zeros(f32, channels)
    # Each patch's row among those that are transformed, or -1 if it is summed directly.
    slots, suited = stack(i64, _MOST_PATCHES), Var(0)

    def corner_of(patch: Val) -> Point:
        place = Point(unravel(patch, grid), 1)
        return place.moved({axis.number: axis.start(place[axis.number]) for axis in axes})

    cycles = patches * planes * channels * panels * t.vectors
    first, stop = share(blocks * column_blocks, cycles=cycles)
    with loop(first, stop) as unit:
        start, following = ((unit // column_blocks + i) * patches // blocks for i in (0, 1))
        block, count = unit % column_blocks, following - start
        low, high = ((block + i) * panels // column_blocks for i in (0, 1))
        column, end = low * width, minimum(high * width, outputs)
        is_new = (unit == first) | (block == 0)
        suited.set(where(is_new, 0, suited))
        with loop(count) as s:
            corner, table = corner_of(start + s), tables.row(s)
            _prefetch_for_epilogue(out, axes, corner, column, end)
            with when(is_new):
                _list_pixels(table, x, axes, corner, blank)
                sides = (axis.outputs_from(corner[axis.number]) for axis in axes)
                slots[s] = -1
                with when(
                    accuracy_check(points, window)(table, channels, shares.origin, *sides) != 0
                ):
                    row = inputs.from_column(suited * in_pitch)
                    input_transform(points)(table, channels, *row)
                    slots[s] = suited
                    suited.set(suited + 1)
        right = Rows(transformed.pointer({1: low}), transformed.strides[0])
        _batched_gemm(t)(
            planes, suited, channels, high - low, *inputs, in_pitch, *right, *products, pitch
        )
        with loop(count) as s:
            with when(slots[s] >= 0):
                patch = products.from_column(slots[s] * pitch)
                output_transform(points, window)(*patch, *sums, end - column)
            with when(slots[s] < 0):
                some = (high - low, plain.pointer({1: low}))
                _direct_conv(points, window, t)(tables.row(s), channels, *some, *sums)
            with _outputs(axes, corner_of(start + s)) as (pixel, number):
                finish_row(out, pixel, sums.row(number), outputs, t.lanes(f32), column, end)
