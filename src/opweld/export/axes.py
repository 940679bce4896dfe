"""Sorting, merging and padding tensors' axes at run time, as `ops.arrangement` does in Python."""

from __future__ import annotations

from collections.abc import Sequence

from opweld.dsl.control import loop, repeat_while, when
from opweld.dsl.memory import Ptr, stack
from opweld.dsl.values import Int, Val, Var, maximum, val, where
from opweld.dtypes import boolean, i64
from opweld.errors import Status
from opweld.export.failures import NUMBER, fail, require
from opweld.export.tensors import MOST_AXES, Tensor
from opweld.runtime.native import system

EVERY_AXIS = -1  # as a set of bits
_ABSENT = -(2**63)  # the stride of a tensor that is broadcast along an axis


def size_at(tensor: Tensor, axis: Val) -> Val:
    """An axis before the first has size 1."""
    return where(axis >= 0, tensor.sizes[maximum(axis, 0)], 1)


def broadcast(tensors: Sequence[tuple[Tensor, int]], result: Tensor) -> None:
    """Give the result the shape that the tensors broadcast to, each without that many last axes."""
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


def append_axis(tensor: Tensor, size: Int, stride: Int = 0) -> None:
    require(tensor.rank < MOST_AXES, f"the result has over {MOST_AXES} axes")
    tensor.sizes[tensor.rank], tensor.strides[tensor.rank] = size, stride
    tensor.rank += 1


class Axes:
    """A table, in whose rows are an axis's size and then its stride in each tensor."""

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
                axes[axis][column] = where(is_present, tensor.strides[maximum(own, 0)], _ABSENT)
        return axes

    def folded(self, chosen: Int, count: int, lead: int) -> Axes:
        """`count` axes over the chosen ones' elements, in the memory order of tensor `lead`."""
        merged, left, is_empty = Axes(self.tensors), Var(0), Var(val(False, boolean))
        with loop(self.count) as axis, when(val(chosen) >> axis & 1 != 0):
            left.set(left | (self[axis][0] > 1).to(i64) << axis)
            is_empty.set(is_empty | (self[axis][0] == 0))
        with repeat_while(lambda: (left != 0) & ~is_empty):
            axis = self._longest_stride(left, lead % self.tensors)
            left.set(left & ~(1 << axis))
            merged._add(self[axis])
        with when(merged.count > count):
            message = (
                f"the axes merge to {NUMBER}, but the kernel takes {count}; use contiguous tensors"
            )
            fail(Status.NO_KERNEL, message, merged.count)
        padded = Axes(self.tensors)
        padded.count.set(count)
        with loop(count) as axis:
            system.clear(padded[axis], 8 * (1 + self.tensors))
            padded[axis][0] = where(is_empty & (axis == count - 1), 0, 1)
        system.copy(padded[count - merged.count], merged[0], merged.count * (8 + 8 * self.tensors))
        return padded

    def _longest_stride(self, among: Val, tensor: int) -> Val:
        best, longest = Var(0), Var(-1)
        with loop(self.count) as axis:
            stride = abs(self.stride(axis, tensor))
            with when((among >> axis & 1 != 0) & (stride > longest)):
                best.set(axis)
                longest.set(stride)
        return best.get()

    def _add(self, row: Ptr) -> None:
        """As part of the last axis, where every tensor's memory allows that."""
        size, merges = Var(row[0]), Var(self.count > 0)
        with when(merges):
            last = self[self.count - 1]
            for column in range(1, 1 + self.tensors):
                following = where(row[column] == _ABSENT, _ABSENT, row[column] * row[0])
                merges.set(merges & (last[column] == following))
            with when(merges):
                size.set(size * last[0])
                self.count.set(self.count - 1)
        system.copy(self[self.count], row, 8 * (1 + self.tensors))
        self[self.count][0] = size
        self.count.set(self.count + 1)

    def stride(self, axis: Int, tensor: int) -> Val:
        stride = self[axis][1 + tensor]
        return where(stride == _ABSENT, 0, stride)

    def extend(self, arranged: Tensor, tensor: int, *, stretched: bool = True) -> None:
        """Append these axes, as they are in one of the tensors."""
        with loop(self.count) as axis:
            size, is_absent = self[axis][0], self[axis][1 + tensor] == _ABSENT
            size = size if stretched else where(is_absent, 1, size)
            append_axis(arranged, size, self.stride(axis, tensor))

    def moves_least(self, others: Axes) -> Val:
        """Whether the last axis has a shorter stride in the first tensor than the others' last."""
        ours, theirs = self.count - 1, others.count - 1
        closer = abs(self.stride(ours, 0)) < abs(others.stride(theirs, 0))
        return (self[ours][0] > 1) & (closer | (others[theirs][0] == 1))
