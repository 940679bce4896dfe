"""Where a sliding window lies in its input."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from opweld.dsl.control import loop
from opweld.dsl.memory import Ptr
from opweld.dsl.values import Int, Val, ceil_div, maximum, minimum, val, where
from opweld.dsl.view import Point, View
from opweld.ir import Shape, Size
from opweld.ir.sizes import estimate
from opweld.opset.windows import Ints


class Axis(NamedTuple):
    """A spatial axis. `size` is its length in the input."""

    number: int
    size: Size
    taps: int
    stride: int
    dilation: int
    before: Size

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def start(self, position: Int) -> Val:
        """Where in the input an output's window starts."""
        return val(position) * self.stride - self.before

    def taps_inside(self, position: Int) -> tuple[Val, Val]:
        """The range of an output's taps that are not padding."""
        return steps_inside(self.start(position), self.dilation, self.taps, self.size)


def axes_of(
    x: View, window: Shape, *, strides: Ints, dilations: Ints, before: Shape, after: Shape
) -> list[Axis]:
    """The window must be static."""
    per_axis = zip(x.shape[2:], map(estimate, window), strides, dilations, before, strict=True)
    return [Axis(number, *rest) for number, rest in enumerate(per_axis, 2)]


def steps_inside(start: Val, step: int, count: Int, size: Int) -> tuple[Val, Val]:
    """The range of `count` steps from `start` that are within an axis of `size`."""
    first = minimum(ceil_div(maximum(-start, 0), step), count)
    return first, minimum(ceil_div(maximum(size - start, 0), step), count)


@contextmanager
def each_tap(output: Point, axes: Sequence[Axis]) -> Iterator[tuple[Point, Point]]:
    """Loop over the taps on `axes` that are not padding. Yields the input's point, and the tap."""
    under: dict[int, Int] = {}
    tap: dict[int, Int] = {}
    ranges = [axis.taps_inside(output[axis.number]) for axis in axes]
    with ExitStack() as loops:
        for axis, inside in zip(axes, ranges, strict=True):
            tap[axis.number] = k = loops.enter_context(loop(*inside))
            under[axis.number] = axis.start(output[axis.number]) + k * axis.dilation
        yield output.moved(under), Point(tap)


def addresses_along(line: Ptr, columns: Val, width: Int, pitch: Int, blank: Ptr) -> Val:
    """The addresses of these pixels of a row. Padding points at `blank`, which holds zeros."""
    inside = (columns >= 0) & (columns < width)
    return where(inside, line.address + columns * (val(pitch) * line.dtype.bytes), blank.address)


@dataclass(frozen=True)
class Slide:
    """A row of the window, at neighbouring output pixels that are summed at once."""

    pixels: int
    taps: int
    stride: int
    dilation: int

    @property
    def columns(self) -> list[int]:
        """The input pixels that a row reads, relative to the start of the first window."""
        starts = range(0, self.pixels * self.stride, self.stride)
        return sorted({start + k * self.dilation for start in starts for k in range(self.taps)})

    def readers(self, column: int) -> Iterator[tuple[int, int]]:
        """Each output pixel that reads this input pixel, and with which tap."""
        for tap in range(self.taps):
            pixel, between = divmod(column - tap * self.dilation, self.stride)
            if not between and 0 <= pixel < self.pixels:
                yield pixel, tap
