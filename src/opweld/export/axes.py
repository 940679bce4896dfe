"""Sorting, merging and padding tensors' axes at run time, for `export.arrange`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from opweld.dsl.control import loop, repeat_while, when
from opweld.dsl.memory import Ptr, stack
from opweld.dsl.values import Int, Val, Var, maximum, val, where
from opweld.dtypes import boolean, i64
from opweld.errors import Status
from opweld.export.errors import NUMBER, fail, require
from opweld.export.tensors import MOST_AXES, Tensor
from opweld.runtime.native import system

_BROADCAST = -(2**63)  # the stride of a tensor that is broadcast along an axis


def size_at(tensor: Tensor, axis: Val) -> Val:
    """An axis before the first has size 1."""
    return where(axis >= 0, tensor.sizes[maximum(axis, 0)], 1)


def broadcast(tensors: Sequence[tuple[Tensor, int]], result: Tensor) -> None:
    """Set the result's shape by broadcasting. Each tensor comes with its count of core axes."""
    result.rank = 0
    for tensor, core in tensors:
        result.rank = maximum(result.rank, tensor.rank - core)
    with loop(result.rank) as axis:
        size = Var(1)
        for tensor, core in tensors:
            own = size_at(tensor, axis - result.rank + tensor.rank - core)
            message = f"the operands' sizes {NUMBER} and {NUMBER} do not broadcast"
            require((own == 1) | (size == 1) | (own == size), message, size, own)
            size.set(where(own == 1, size, own))
        result.sizes[axis] = size


def append_axis(tensor: Tensor, size: Int) -> None:
    require(tensor.rank < MOST_AXES, f"the result has over {MOST_AXES} axes")
    tensor.sizes[tensor.rank] = size
    tensor.rank += 1


class Axis(NamedTuple):
    """An axis's size, and then its stride in each tensor."""

    row: Ptr

    @property
    def size(self) -> Val:
        return self.row[0]

    def size_in(self, tensor: int) -> Val:
        return where(self.row[1 + tensor] == _BROADCAST, 1, self.size)

    def stride_in(self, tensor: int) -> Val:
        return where(self.row[1 + tensor] == _BROADCAST, 0, self.row[1 + tensor])


class Axes:
    """A table with one row for each axis, laid out as `Axis` says."""

    def __init__(self, tensors: int) -> None:
        self.tensors, self.count = tensors, Var(0)
        self._words = stack(i64, MOST_AXES * (1 + tensors))

    def __getitem__(self, axis: Int) -> Ptr:
        return self._words + val(axis) * (1 + self.tensors)

    @staticmethod
    def of(sizes: Ptr, rank: Val, tensors: Sequence[tuple[Tensor, int]]) -> Axes:
        axes = Axes(len(tensors))
        axes.count.set(rank)
        with loop(rank) as axis:
            axes[axis][0] = size = sizes[axis]
            for column, (tensor, core) in enumerate(tensors, 1):
                own = axis - rank + tensor.rank - core
                is_present = (own >= 0) & (size_at(tensor, own) == size)
                axes[axis][column] = where(is_present, tensor.strides[maximum(own, 0)], _BROADCAST)
        return axes

    def merged_axes(self, chosen: Int, count: int, lead: int) -> list[Axis]:
        """Merge the axes in the bit mask `chosen` to `count` axes, sorted by tensor `lead`."""
        merged, left, is_empty = Axes(self.tensors), Var(0), Var(val(False, boolean))
        with loop(self.count) as axis, when(val(chosen) >> axis & 1 != 0):
            left.set(left | (self[axis][0] > 1).to(i64) << axis)
            is_empty.set(is_empty | (self[axis][0] == 0))
        with repeat_while(lambda: (left != 0) & ~is_empty):
            axis = self._axis_with_largest_stride(left, lead % self.tensors)
            left.set(left & ~(1 << axis))
            merged._append_or_merge(self[axis])
        with when(merged.count > count):
            message = (
                f"the axes merge to {NUMBER}, but the kernel takes {count}; use contiguous tensors"
            )
            fail(Status.NO_KERNEL, message, merged.count)
        padded = Axes(self.tensors)
        with loop(count) as axis:
            system.clear(padded[axis], 8 * (1 + self.tensors))
            padded[axis][0] = where(is_empty & (axis == count - 1), 0, 1)
        system.copy(padded[count - merged.count], merged[0], merged.count * (8 + 8 * self.tensors))
        return [Axis(padded[axis]) for axis in range(count)]

    def _axis_with_largest_stride(self, among: Val, tensor: int) -> Val:
        best, longest = Var(0), Var(-1)
        with loop(self.count) as axis:
            stride = abs(Axis(self[axis]).stride_in(tensor))
            with when((among >> axis & 1 != 0) & (stride > longest)):
                best.set(axis)
                longest.set(stride)
        return best.get()

    def _append_or_merge(self, row: Ptr) -> None:
        """Append an axis, or merge it into the last one if every tensor's strides allow that."""
        size, merges = Var(row[0]), Var(self.count > 0)
        with when(merges):
            last = self[self.count - 1]
            for column in range(1, 1 + self.tensors):
                following = where(row[column] == _BROADCAST, _BROADCAST, row[column] * row[0])
                merges.set(merges & (last[column] == following))
            with when(merges):
                size.set(size * last[0])
                self.count.set(self.count - 1)
        system.copy(self[self.count], row, 8 * (1 + self.tensors))
        self[self.count][0] = size
        self.count.set(self.count + 1)
