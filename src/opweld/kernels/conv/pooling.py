"""Pooling, a line of outputs at a time.

A window is separable: the input lines under a line of outputs are first folded into one, in
scratch memory, and the window then slides along that. The input is read in place. Vectors run
across the channels if those are innermost, and otherwise along the line.
"""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import reduce
from typing import Any

from opweld import opset
from opweld.dsl.control import loop, vectors
from opweld.dsl.function import target
from opweld.dsl.layout import Layout, Run
from opweld.dsl.values import (
    Int,
    Val,
    Var,
    clamp,
    lane_numbers,
    larger,
    maximum,
    minimum,
    val,
    where,
)
from opweld.dsl.view import Point, View, unravel
from opweld.dtypes import FLOATS, NUMBERS, DType, f32, i32, i64
from opweld.ir import Definition, Shape, Size, sizes
from opweld.kernels.conv.windows import Axis, axes_of, each_tap, steps_inside
from opweld.kernels.core.formats import Format
from opweld.kernels.core.group import Epilogue
from opweld.kernels.core.registry import AGNOSTIC, ANY_DTYPE, Form, Takes, kernel
from opweld.kernels.core.rows import Rows
from opweld.kernels.core.task import scratch, share, slow_path, tunable
from opweld.kernels.loops.nest import count_of
from opweld.opset import packed
from opweld.opset.reductions import lowest
from opweld.opset.windows import max_pool_indices

_CHANNELS_LAST = Takes(Format.NHWC, pitched=True)
_CHANNELS = 128  # in a unit of work
_LINE = 4096  # elements in a unit of work, unless the window needs more
_MOST_LINES, _MOST_UNROLLED = 32, 7  # in a unit of work; taps
_AHEAD = 1024  # elements, at least, that are prefetched
_FARTHEST = 1 << 16  # reach or stride for which a line's padding is written out


@dataclass
class _Pool:
    out: Epilogue
    x: View
    along: Axis
    across: list[Axis]
    dtype: DType  # of the totals
    identity: float
    combine: Callable[[Val, Val], Val]
    averages: bool

    @property
    def lanes(self) -> int:
        """Two vectors halve the cost of the short loops over taps."""
        return 2 * target().tiling.vector_bytes // self.dtype.bytes

    def lanes_for(self, count: Int) -> int:
        """One vector will do for a short end."""
        return self.lanes // (2 if isinstance(count, int) and count <= self.lanes // 2 else 1)

    def blank(self, lanes: int) -> Val:
        return val(self.identity, self.dtype, lanes)

    def span(self, outputs: Any) -> Any:
        """How much of the input that many neighbouring outputs read."""
        return (outputs - 1) * self.along.stride + self.along.reach

    def pieces(self, box: Mapping[int, Size], run: Callable[[Point, Point], None]) -> None:
        """Call `run(first, stop)` on this task's share of the boxes that the outputs are cut in."""
        shape, along = self.out.shape, self.along
        sides = {n: box.get(n, 1) for n in (0, 1, *(axis.number for axis in (*self.across, along)))}
        units = [Run(n, sizes.ceil_div(shape[n], side)) for n, side in sides.items()]
        folded = sizes.product(axis.taps for axis in self.across) * along.stride
        work = sizes.product(shape) * (2 * (folded + along.taps) + self.out.cost)
        with loop(*share(count_of(units), cycles=work // 8 + 30 * count_of(units))) as unit:
            place = Point(unravel(unit, units))
            first = Point({n: place[n] * side for n, side in sides.items()})
            run(first, Point({n: minimum(first[n] + side, shape[n]) for n, side in box.items()}))

    def folded_across(self, point: Point) -> Val:
        """`point` is an output, but for its place along the line, which is in the input."""
        total = Var(self.blank(point.lanes))
        with each_tap(point, self.across) as (under, _):
            total.set(self.combine(total, self.x.load(under).to(self.dtype)))
            if self.across and (down := self.across[-1]).stride > 1:  # the lines are all new
                pitch = self.x.strides[down.number] * down.stride
                lines = -(-_AHEAD // max(sizes.estimate(pitch), 1))
                later = self.x.pointer(under.index) + pitch * lines
                later.prefetch(point.lanes)
        return total.get()

    def store(self, point: Point, total: Val, taps_along: Callable[[], Val]) -> None:
        if self.averages:
            count = taps_along().to(total.dtype)
            for first, stop in (axis.taps_inside(point[axis.number]) for axis in self.across):
                count *= (stop - first).to(total.dtype)
            total /= count
        self.out.store(point, total)

    def across_channels(self) -> None:
        along, channels = self.along, self.out.shape[1]
        lanes = min(self.lanes, 1 << (max(sizes.estimate(channels, 4), 1) - 1).bit_length())
        pitch = sizes.round_up(sizes.least(channels, _CHANNELS), lanes)
        per_unit = max(_LINE // _CHANNELS, 4 * along.reach) // along.stride + 1
        line = scratch(self.dtype, sizes.least(self.span(per_unit), along.size) * pitch)

        def run(first: Point, stop: Point) -> None:
            low = maximum(along.start(first[along.number]), 0)
            high = minimum(along.start(stop[along.number] - 1) + along.reach, along.size)
            block, end = first[1], stop[1]

            def each_vector(at: Val, body: Callable[[Point], None]) -> None:
                pixel = first.moved({along.number: at})
                vectors(channels, lanes, lambda c, n: body(pixel.along(1, c, lanes, n)), block, end)

            def place(point: Point) -> Val:
                return (point[along.number] - low) * pitch + (point[1] - block)

            def slide(point: Point) -> None:
                total, count = Var(self.blank(lanes)), Var(0)
                with each_tap(point, [along]) as (under, _):
                    total.set(self.combine(total, (line + place(under)).load(lanes)))
                    count.set(count + 1)
                self.store(point, total.get(), count.get)

            with loop(low, high) as at:
                each_vector(
                    at, lambda point: (line + place(point)).store(self.folded_across(point))
                )
            with loop(first[along.number], stop[along.number]) as at:
                each_vector(at, slide)

        self.pieces({1: _CHANNELS, along.number: per_unit}, run)

    def along_lines(self) -> None:
        """Short lines are all folded first, so that loads need not wait for the stores."""
        along, lanes, length = self.along, self.lanes, self.out.shape[self.along.number]
        per_unit = max(_LINE // along.stride // lanes, 1) * lanes
        pitch = self.span(sizes.round_up(sizes.least(length, per_unit), lanes)) + lanes
        down = self.across[-1].number if self.across else 1
        rows = sizes.clamp(tunable("lines", _LINE) // pitch, 1, _MOST_LINES)
        lines = Rows(scratch(self.dtype, rows * pitch), pitch)

        # Whether one piece reads the whole of its line, so that the length is known now.
        is_whole = sizes.at_most(length, per_unit) and sizes.at_most(
            along.before + along.size, self.span(length)
        )

        def run(first: Point, stop: Point) -> None:
            left, right = first[along.number], stop[along.number]
            origin, span = along.start(left), self.span(right - left)
            low, high = steps_inside(origin, 1, span, along.size)

            def fold(at: Val, count: Int) -> None:
                point = corner.along(along.number, origin + low + at, self.lanes_for(count), count)
                (line + low + at).store(self.folded_across(point))

            def slide(at: Val, count: Int) -> None:
                lanes, window = self.lanes_for(count), line + (along.start(at) - origin)
                unrolled = max(n for n in range(1, _MOST_UNROLLED + 1) if along.taps % n == 0)
                total, reach = Var(self.blank(lanes)), unrolled * along.dilation
                with loop(0, along.reach, reach) if along.taps > unrolled else nullcontext(0) as k:
                    taps = (window + k + j for j in range(0, reach, along.dilation))
                    pixels = (tap.load(lanes, lanes, along.stride) for tap in taps)
                    total.set(self.combine(reduce(self.combine, pixels), total))
                point = corner.along(along.number, at, lanes, count)
                self.store(point, total.get(), lambda: self.taps_in_each_lane(point))

            with loop(first[down], stop[down]) as i:
                corner, line = first.moved({down: i}), lines.row(i - first[down])
                # Each part may overrun by less than a vector, which the next part overwrites.
                with loop(0, low, lanes) as k:
                    (line + k).store(self.blank(lanes))
                vectors(along.size if is_whole else high - low, lanes, fold)
                with loop(high, span, lanes) as k:
                    (line + k).store(self.blank(lanes))
            with loop(first[down], stop[down]) as i:
                corner, line = first.moved({down: i}), lines.row(i - first[down])
                vectors(length, lanes, slide, left, right)

        self.pieces({down: rows, along.number: per_unit}, run)

    def taps_in_each_lane(self, point: Point) -> Val:
        """How many are not padding. Counted from the first lane's window, so that i32s will do."""
        along, most = self.along, self.span(self.lanes)
        start = along.start(point[along.number])
        size = clamp(along.size - maximum(start, 0), 0, most).to(i32)
        starts = clamp(start, -most, 0).to(i32) + lane_numbers(point.lanes, i32) * along.stride
        first, stop = steps_inside(starts, along.dilation, along.taps, size)
        return stop - first


def _register(
    definition: Definition[...],
    dtypes: frozenset[DType],
    identity: Callable[[DType], float],
    combine: Callable[[Val, Val], Val],
    source: Takes = AGNOSTIC,
) -> None:
    """Two kernel variants, so that the result keeps the input's memory format."""
    by_pixel = _CHANNELS_LAST._replace(dtype=source.dtype)

    def pool(out: Epilogue, x: View, *, window: Shape, **geometry: Any) -> _Pool:
        axes = axes_of(x, window, **geometry)
        along = max(reversed(axes), key=lambda axis: axis.size != 1)
        across, averages = [a for a in axes if a is not along], combine is Val.__add__
        dtype = x.dtype.computed if x.dtype in dtypes else f32
        return _Pool(out, x, along, across, dtype, identity(x.dtype), combine, averages)

    @kernel(definition, Form.ANCHOR, dtypes=dtypes, inputs=[source], output=Takes(Format.ND))
    def planar(out: Epilogue, x: View, **geometry: Any) -> None:
        lines = pool(out, x, **geometry)
        is_far = max(lines.along.reach, lines.along.stride) > _FARTHEST
        (lines.across_channels if is_far else lines.along_lines)()

    @kernel(definition, Form.ANCHOR, dtypes=dtypes, inputs=[by_pixel], output=_CHANNELS_LAST)
    def channels_last(out: Epilogue, x: View, **geometry: Any) -> None:
        pool(out, x, **geometry).across_channels()


def _maximum(a: Val, b: Val) -> Val:
    """Setting every bit gives a NaN, and takes less time than choosing one."""
    if not a.dtype.is_float:
        return maximum(a, b)
    bits = i32 if a.dtype.bytes == i32.bytes else i64
    return (larger(b, a).bitcast(bits) | -(b != b).to(bits)).bitcast(a.dtype)


_register(opset.max_pool, NUMBERS, lowest, _maximum)
_register(opset.average_pool, FLOATS, lambda _: 0, Val.__add__)
_register(packed.byte_average_pool, frozenset({f32}), lambda _: 0, Val.__add__, ANY_DTYPE)


@kernel(
    max_pool_indices,
    Form.POINT,
    dtypes=NUMBERS,
    inputs=[_CHANNELS_LAST],
    output=Takes(Format.NHWC, dtype=i64),
    cost=30,
)
def max_pool_places(point: Point, x: View, *, window: Shape, **geometry: Any) -> Val:
    if point.axis is not None and point.axis > 1:
        slow_path("finds one maximum at a time")
        return point.lane_by_lane(
            i64, lambda one: max_pool_places(one, x, window=window, **geometry)
        )
    best = Var(val(lowest(x.dtype), x.dtype.computed, point.lanes))
    index, strides = Var(val(-1, i64, point.lanes)), Layout.dense(x.shape).strides
    with each_tap(point, axes_of(x, window, **geometry)) as (under, _):
        value = x.load(under)
        wins = (value > best) | (value != value) | (index < 0)
        place = sum((under[axis] * strides[axis] for axis in range(2, x.rank)), val(0))
        best.set(where(wins, value, best))
        index.set(where(wins, place, index))
    return index.get()
