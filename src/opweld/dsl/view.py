"""How kernels address tensors: a `View` is loaded and stored at a `Point`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from opweld.dsl.control import loop
from opweld.dsl.layout import Layout, Run
from opweld.dsl.memory import Ptr
from opweld.dsl.values import Int, Val, Var, first_lanes, val
from opweld.dtypes import DType
from opweld.ir.sizes import Shape


@dataclass(frozen=True)
class Point:
    """An index (0 on any axis that it omits), and `count` real lanes of a vector along `axis`."""

    index: Mapping[int, Int] = field(default_factory=dict)
    axis: int | None = None
    lanes: int = 1
    count: Int = 1

    def __getitem__(self, axis: int) -> Val:
        return val(self.index.get(axis, 0))

    def moved(self, index: Mapping[int, Int]) -> Point:
        return replace(self, index={**self.index, **index})

    def along(self, axis: int, position: Int, lanes: int, count: Int) -> Point:
        return Point({**self.index, axis: position}, axis, lanes, count)

    @property
    def mask(self) -> Val:
        return first_lanes(self.count, self.lanes)

    def lane_by_lane(self, dtype: DType, element: Callable[[Point], Val]) -> Val:
        """Build a vector one lane at a time, for elements that no stride can reach. It is slow."""
        if self.axis is None:
            return element(self)
        vector = Var(val(0, dtype.computed, self.lanes))
        with loop(self.count) as lane:
            item = element(Point({**self.index, self.axis: self[self.axis] + lane}))
            vector.set(vector.with_lane(lane, item))
        return vector.get()


def unravel(position: Val, runs: Sequence[Run]) -> dict[int, Int]:
    """The index of the element that is `position`-th when `runs` are walked in order."""
    index: dict[int, Int] = {}
    for axis, size in reversed(runs[1:]):
        index[axis], position = position % size, position // size
    return index | {run.axis: position for run in runs[:1]}


@dataclass(frozen=True)
class View:
    """A pointer to element (0, ..., 0), with sizes and strides that are static or run-time."""

    origin: Ptr
    layout: Layout

    @property
    def dtype(self) -> DType:
        return self.origin.dtype

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def strides(self) -> Shape:
        return self.layout.strides

    @property
    def rank(self) -> int:
        return len(self.shape)

    def broadcast(self, shape: Shape) -> View:
        return View(self.origin, self.layout.broadcast(shape))

    def transposed(self, perm: Sequence[int]) -> View:
        return View(self.origin, self.layout.transposed(perm))

    def part(self, layout: Layout) -> View:
        """The elements that a layout picks, whose offset counts from this view's first."""
        return View(self.origin + layout.offset, Layout(layout.shape, layout.strides))

    def pointer(self, index: Mapping[int, Int]) -> Ptr:
        pointer = self.origin
        for axis, position in sorted(index.items()):
            if self.strides[axis] != 0:
                pointer += val(position) * self.strides[axis]
        return pointer

    def matrix(self, index: Mapping[int, Int]) -> View:
        """The last two axes, at an index into the others."""
        return View(self.pointer(index), Layout(self.shape[-2:], self.strides[-2:]))

    def row(self, index: Mapping[int, Int]) -> View:
        """The last axis, at an index into the others."""
        return View(self.pointer(index), Layout(self.shape[-1:], self.strides[-1:]))

    def load(self, point: Point) -> Val:
        """A scalar if all lanes would be equal, and otherwise a vector."""
        pointer = self.pointer(point.index)
        if point.axis is None or self.strides[point.axis] == 0:
            return pointer.load()
        return pointer.load(point.lanes, point.count, self.strides[point.axis])

    def store(self, point: Point, value: Val) -> None:
        stride = 1 if point.axis is None else self.strides[point.axis]
        filled = value.repeated(point.lanes * (1 + self.dtype.is_complex))
        self.pointer(point.index).store(filled, point.count, stride)
