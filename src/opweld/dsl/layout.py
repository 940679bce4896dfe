"""Where a tensor's elements lie in a buffer. Pure size algebra: nothing here emits code."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opweld.ir.sizes import Shape, Size, at_most, estimate, least

_SHORTEST_RUN = 16  # elements; with fewer between gaps, a copy is faster


class Run(NamedTuple):
    """Axes merged into one loop of `size` steps, which has the stride of the innermost, `axis`."""

    axis: int
    size: Size


@dataclass(frozen=True)
class Layout:
    """Element `index` is at `offset + sum(index * strides)`."""

    shape: Shape
    strides: Shape
    offset: Size = 0

    @staticmethod
    def dense(shape: Shape, order: Sequence[int] | None = None) -> Layout:
        """No gaps, with the axes in `order`, outermost first."""
        strides: list[Size] = [0] * len(shape)
        step: Size = 1
        for axis in reversed(range(len(shape)) if order is None else order):
            strides[axis], step = step, step * shape[axis]
        return Layout(shape, tuple(strides))

    def is_dense(self, order: Sequence[int] | None = None) -> bool:
        wanted = Layout.dense(self.shape, order).strides
        return all(
            n == 1 or a == b for n, a, b in zip(self.shape, self.strides, wanted, strict=True)
        )

    def is_pitched(self, order: Sequence[int]) -> bool:
        """Whether the last axis in `order` is long and contiguous, and the one before clears it."""
        *_, rows, inner = order
        length, strides = self.shape[inner], self.regular(order).strides
        is_long = estimate(length) >= _SHORTEST_RUN
        return is_long and strides[inner] == 1 and at_most(length, strides[rows])

    def regular(self, order: Sequence[int]) -> Layout:
        """The same elements. An axis of size 1 gets the stride that follows from this order."""
        strides = list(self.strides)
        step: Size = 1
        for axis in reversed(order):
            strides[axis] = step if self.shape[axis] == 1 else strides[axis]
            step = strides[axis] * self.shape[axis]
        return Layout(self.shape, tuple(strides), self.offset)

    @property
    def moving_axes(self) -> list[int]:
        return [i for i, size in enumerate(self.shape) if size != 1 and self.strides[i] != 0]

    @property
    def order(self) -> tuple[int, ...]:
        """The axes from the longest stride to the shortest. Broadcast and unit axes stay put."""
        axes, moving = list(range(len(self.shape))), self.moving_axes
        # A hint can be too small for a window, which leaves a size and its strides at 0 or below.
        scale = 1 if all(estimate(self.shape[axis]) > 1 for axis in moving) else 1 << 12
        by_stride = sorted(moving, key=lambda axis: -abs(estimate(self.strides[axis], scale)))
        for place, axis in zip(moving, by_stride, strict=True):
            axes[place] = axis
        return tuple(axes)

    @property
    def ends_innermost(self) -> bool:
        return self.order[-1:] == (len(self.shape) - 1,)

    def transposed(self, perm: Sequence[int]) -> Layout:
        shape, strides = (
            tuple(per_axis[i] for i in perm) for per_axis in (self.shape, self.strides)
        )
        return Layout(shape, strides, self.offset)

    def narrowed(self, axis: int, start: Size, count: Size, step: int = 1) -> Layout:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = count, strides[axis] * step
        return Layout(tuple(shape), tuple(strides), self.offset + start * self.strides[axis])

    def block(self, corner: Shape, shape: Shape) -> Layout:
        """The part of this shape that starts at an index."""
        steps = (index * stride for index, stride in zip(corner, self.strides, strict=True))
        return Layout(shape, self.strides, self.offset + sum(steps))

    def pieces(self, axis: int, shapes: Iterable[Shape]) -> Iterator[Layout]:
        """Parts of these shapes, one after another along an axis."""
        offset = self.offset
        for shape in shapes:
            yield Layout(shape, self.strides, offset)
            offset += shape[axis] * self.strides[axis]

    def broadcast(self, shape: Shape) -> Layout:
        new = len(shape) - len(self.shape)
        strides = (
            0 if size == 1 else stride if size == wanted else stride * (least(size, 2) - 1)
            for size, stride, wanted in zip(self.shape, self.strides, shape[new:], strict=True)
        )
        return Layout(shape, (*(0,) * new, *strides), self.offset)

    def reshaped(self, shape: Shape) -> Layout | None:
        """The same memory under another shape, if strides can express it."""
        runs = merge_axes(self.shape, range(len(self.shape)), [self]) or [Run(0, 1)]
        strides: list[Size] = []
        covered: Size = 1
        for size in reversed(shape):
            if covered == runs[-1].size and len(runs) > 1:
                covered, _ = 1, runs.pop()
            strides.append(covered * (self.strides[runs[-1].axis] if runs[-1].size != 1 else 1))
            covered = covered * size
        return Layout(shape, tuple(reversed(strides)), self.offset) if len(runs) == 1 else None


def merge_axes(shape: Shape, axes: Iterable[int], layouts: Sequence[Layout]) -> list[Run]:
    """`axes` (outermost first) as the fewest loops that address every one of `layouts`."""
    runs: list[Run] = []
    for axis in axes:
        size = shape[axis]
        if size == 1:
            continue
        if runs and all(x.strides[runs[-1].axis] == x.strides[axis] * size for x in layouts):
            size = size * runs.pop().size
        runs.append(Run(axis, size))
    return runs
