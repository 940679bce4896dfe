"""Pooling, a line of outputs at a time.

A window is separable: the input lines under a line of outputs are first folded into one, in
scratch memory, and the window then slides along that. The input is read in place. Vectors run
across the channels if those are innermost, and otherwise along the line.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from opweld import opset
from opweld.dsl.control import loop, vectors
from opweld.dsl.function import target
from opweld.dsl.layout import Layout, Run
from opweld.dsl.values import Int, Val, Var, clamp, lane_numbers, maximum, minimum, val, where
from opweld.dsl.view import Point, View, unravel
from opweld.dtypes import FLOATS, NUMBERS, DType, i32, i64
from opweld.ir import Definition, Shape, Size, sizes
from opweld.kernels.conv.windows import Axis, axes_of, each_tap, steps_inside
from opweld.kernels.core.formats import Format
from opweld.kernels.core.group import Epilogue
from opweld.kernels.core.registry import Form, Takes, kernel
from opweld.kernels.core.task import scratch, share
from opweld.kernels.loops.nest import count_of
from opweld.opset.reductions import lowest
from opweld.opset.windows import max_pool_indices

_CHANNELS_LAST = Takes(Format.NHWC, pitched=True)
_CHANNELS = 128  # in a unit of work
_LINE = 4096  # elements in a unit of work, unless the window needs more
_FARTHEST = 1 << 16  # reach or stride for which a line's padding is written out


@dataclass
class _Pool:
    out: Epilogue
    x: View
    along: Axis
    across: list[Axis]
    identity: float
    combine: Callable[[Val, Val], Val]
    averages: bool

    @property
    def lanes(self) -> int:
        """Two vectors halve the cost of the short loops over taps."""
        return 2 * target().tiling.vector_bytes // self.x.dtype.computed.bytes

    def blank(self, lanes: int) -> Val:
        return val(self.identity, self.x.dtype.computed, lanes)

    def span(self, outputs: Any) -> Any:
        """How much of the input that many neighbouring outputs read."""
        return (outputs - 1) * self.along.stride + self.along.reach

    def pieces(self, channels: Size, per_unit: Size, run: Callable[[Point, Val], None]) -> None:
        """Call `run(first, stop)` on this task's share of the lines, in pieces of `per_unit`."""
        shape, along = self.out.shape, self.along
        units = [Run(0, shape[0]), Run(1, channels)]
        units += [Run(axis.number, shape[axis.number]) for axis in self.across]
        units.append(Run(along.number, sizes.ceil_div(shape[along.number], per_unit)))
        folded = sizes.product(axis.taps for axis in self.across) * along.stride
        work = sizes.product(shape) * (2 * (folded + along.taps) + self.out.cost)
        with loop(*share(count_of(units), cycles=work // 8 + 30 * count_of(units))) as unit:
            first = Point(unravel(unit, units))
            first = first.moved({along.number: first[along.number] * per_unit})
            run(first, minimum(first[along.number] + per_unit, shape[along.number]))

    def folded_across(self, point: Point) -> Val:
        """`point` is an output, but for its place along the line, which is in the input."""
        total = Var(self.blank(point.lanes))
        with each_tap(point, self.across) as (under, _):
            total.set(self.combine(total, self.x.load(under)))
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
        line = scratch(self.x.dtype.computed, sizes.least(self.span(per_unit), along.size) * pitch)

        def run(first: Point, stop: Val) -> None:
            low = maximum(along.start(first[along.number]), 0)
            high = minimum(along.start(stop - 1) + along.reach, along.size)
            block = first[1] * _CHANNELS

            def each_vector(at: Val, body: Callable[[Point], None]) -> None:
                pixel, end = first.moved({along.number: at}), minimum(block + _CHANNELS, channels)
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
            with loop(first[along.number], stop) as at:
                each_vector(at, slide)

        self.pieces(sizes.ceil_div(channels, _CHANNELS), per_unit, run)

    def along_lines(self) -> None:
        along, lanes, length = self.along, self.lanes, self.out.shape[self.along.number]
        per_unit = max(_LINE // along.stride // lanes, 1) * lanes
        outputs = sizes.round_up(sizes.least(length, per_unit), lanes)
        line = scratch(self.x.dtype.computed, self.span(outputs) + lanes)

        def run(first: Point, stop: Val) -> None:
            origin = along.start(first[along.number])
            span = self.span(stop - first[along.number])
            low, high = steps_inside(origin, 1, span, along.size)

            def fold(at: Val, count: Int) -> None:
                point = first.along(along.number, origin + low + at, lanes, count)
                (line + low + at).store(self.folded_across(point))

            def slide(at: Val, count: Int) -> None:
                total, window = Var(self.blank(lanes)), line + (along.start(at) - origin)
                with loop(0, along.reach, along.dilation) as k:
                    total.set(self.combine(total, (window + k).load(lanes, lanes, along.stride)))
                point = first.along(along.number, at, lanes, count)
                self.store(point, total.get(), lambda: self.taps_in_each_lane(at))

            # Each part may overrun by less than a vector, which the next part overwrites.
            with loop(0, low, lanes) as k:
                (line + k).store(self.blank(lanes))
            vectors(high - low, lanes, fold)
            with loop(high, span, lanes) as k:
                (line + k).store(self.blank(lanes))
            vectors(length, lanes, slide, first[along.number], stop)

        self.pieces(self.out.shape[1], per_unit, run)

    def taps_in_each_lane(self, position: Val) -> Val:
        """How many are not padding. Counted from the first lane's window, so that i32s will do."""
        along, most = self.along, self.span(self.lanes)
        start = along.start(position)
        size = clamp(along.size - maximum(start, 0), 0, most).to(i32)
        starts = clamp(start, -most, 0).to(i32) + lane_numbers(self.lanes, i32) * along.stride
        first, stop = steps_inside(starts, along.dilation, along.taps, size)
        return stop - first


def _register(
    definition: Definition[...],
    dtypes: frozenset[DType],
    identity: Callable[[DType], float],
    combine: Callable[[Val, Val], Val],
) -> None:
    """Two kernel variants, so that the result keeps the input's memory format."""

    def pool(out: Epilogue, x: View, *, window: Shape, **geometry: Any) -> _Pool:
        axes = axes_of(x, window, **geometry)
        along = max(reversed(axes), key=lambda axis: axis.size != 1)
        across, averages = [a for a in axes if a is not along], definition is opset.average_pool
        return _Pool(out, x, along, across, identity(x.dtype), combine, averages)

    @kernel(definition, Form.ANCHOR, dtypes=dtypes, output=Takes(Format.ND))
    def planar(out: Epilogue, x: View, **geometry: Any) -> None:
        lines = pool(out, x, **geometry)
        is_far = max(lines.along.reach, lines.along.stride) > _FARTHEST
        (lines.across_channels if is_far else lines.along_lines)()

    @kernel(definition, Form.ANCHOR, dtypes=dtypes, inputs=[_CHANNELS_LAST], output=_CHANNELS_LAST)
    def channels_last(out: Epilogue, x: View, **geometry: Any) -> None:
        pool(out, x, **geometry).across_channels()


_register(opset.max_pool, NUMBERS, lowest, maximum)
_register(opset.average_pool, FLOATS, lambda _: 0, Val.__add__)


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
