"""Fitting tensors of any rank into an operator's one symbolic graph.

Axes that play the same part are sorted by stride, merged where memory allows, and padded with axes
of size 1 to a fixed count. Only tensors whose axes will not merge to that count need another graph.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

from opweld.dsl.layout import Layout
from opweld.ir import check
from opweld.kernels.core.formats import Format
from opweld.opset.channels import channel_axis

Ints = tuple[int, ...]
Attributes = Mapping[str, Any]


class Strided(NamedTuple):
    shape: Ints
    strides: Ints

    @property
    def order(self) -> Ints:
        return Layout(*self).order


class Arranged(NamedTuple):
    """The tensors (inputs, then the result) as the graph takes them, and what that graph is."""

    tensors: Sequence[Strided]
    shapes: Sequence[tuple[int | str, ...]]  # of the inputs; a name is a run-time size
    attributes: Attributes = MappingProxyType({})  # those that the arrangement has changed
    order: Ints = ()  # in memory, of the axes of tensors of this rank
    dense: bool = False  # whether the first input and the result lie in that order with no gaps


class _Axis(NamedTuple):
    size: int
    strides: tuple[int | None, ...]  # in each tensor; None in one that is broadcast along it


def _axes(shape: Ints, tensors: Sequence[Strided]) -> list[_Axis]:
    def stride(tensor: Strided, axis: int) -> int | None:
        present = -axis <= len(tensor.shape) and tensor.shape[axis] == shape[axis]
        return tensor.strides[axis] if present else None

    return [_Axis(shape[i], tuple(stride(x, i) for x in tensors)) for i in range(-len(shape), 0)]


def _folded(axes: Sequence[_Axis], count: int, lead: int, tensors: int) -> list[_Axis]:
    """At least `count` axes that visit the same elements, in the memory order of tensor `lead`."""
    merged: list[_Axis] = []
    for axis in sorted(axes, key=lambda axis: -abs(axis.strides[lead] or 0)):
        following = tuple(None if step is None else step * axis.size for step in axis.strides)
        if axis.size == 0:
            merged = [_Axis(0, (0,) * tensors)]
            break
        if merged and axis.size > 1 and merged[-1].strides == following:
            merged[-1] = _Axis(merged[-1].size * axis.size, axis.strides)
        elif axis.size > 1:
            merged.append(axis)
    while count < len(merged):
        count *= 2
    return [_Axis(1, (0,) * tensors)] * (count - len(merged)) + merged


def _along(axes: Sequence[_Axis], tensor: int, *, stretched: bool = True) -> Strided:
    steps = [axis.strides[tensor] for axis in axes]
    sizes = (a.size if stretched or s is not None else 1 for a, s in zip(axes, steps, strict=True))
    return Strided(tuple(sizes), tuple(step or 0 for step in steps))


def _names(prefix: object, count: int) -> tuple[str, ...]:
    return tuple(f"n{prefix}_{axis}" for axis in range(count))


def _moves_least(axes: Sequence[_Axis], others: Sequence[_Axis]) -> bool:
    """Whether the last of `axes` has a shorter stride than the last of `others`."""
    ours, theirs = axes[-1], others[-1]
    closer = abs(ours.strides[0] or 0) < abs(theirs.strides[0] or 0)
    return ours.size > 1 and (closer or theirs.size == 1)


class Arrangement:
    """Takes every tensor as it comes."""

    def arrange(self, tensors: Sequence[Strided], attributes: Attributes) -> Arranged:
        return Arranged(tensors, [_names(i, len(x.shape)) for i, x in enumerate(tensors[:-1])])

    def inputs_for(self, inputs: Sequence[Strided]) -> Sequence[Strided]:
        """What to compute with, once the given inputs are found valid."""
        return inputs

    def result_order(self, inputs: Sequence[Strided], shape: Ints) -> Ints:
        """How to lay a new result out: like the fullest input of its rank."""
        alike = [x for x in inputs if len(x.shape) == len(shape)]
        fullest = max(alike, key=lambda x: len(Layout(*x).moving_axes), default=None)
        return fullest.order if fullest else tuple(range(len(shape)))

    def samples(self, operands: int) -> Iterator[tuple[list[Ints], Attributes]]:
        """Shapes and attributes that between them need each of the usual graphs."""
        return iter(())


class MatrixAndVector(Arrangement):
    def samples(self, operands: int) -> Iterator[tuple[list[Ints], Attributes]]:
        yield [(2, 2), (2,)], {}


class Elementwise(Arrangement):
    def arrange(self, tensors: Sequence[Strided], attributes: Attributes) -> Arranged:
        axes = _folded(_axes(tensors[-1].shape, tensors), 4, -1, len(tensors))
        shapes = [_names("", len(axes))] * (len(tensors) - 1)
        return Arranged([_along(axes, i) for i in range(len(tensors))], shapes)

    def samples(self, operands: int) -> Iterator[tuple[list[Ints], Attributes]]:
        yield [(2,)] * operands, {}


@dataclass(frozen=True)
class Batched(Arrangement):
    """Each tensor ends in `cores` axes of its own, after others that broadcast.

    An input whose core is None has no such others.
    """

    cores: tuple[int | None, ...]
    count: int = 4

    def arrange(self, tensors: Sequence[Strided], attributes: Attributes) -> Arranged:
        batches, cores = [], []
        for (shape, strides), core in zip(tensors, self.cores, strict=True):
            cut = 0 if core is None else max(len(shape) - core, 0)
            missing = (1,) * max((core or 0) - len(shape), 0)
            batches.append(Strided(shape[:cut], strides[:cut]))
            cores.append(Strided(missing + shape[cut:], missing + strides[cut:]))
        axes = _folded(_axes(batches[-1].shape, batches), self.count, -1, len(tensors))
        arranged = []
        for i, (shape, strides) in enumerate(cores):
            batch = _along([] if self.cores[i] is None else axes, i, stretched=False)
            arranged.append(Strided(batch.shape + shape, batch.strides + strides))
        return super().arrange(arranged, attributes)

    def result_order(self, inputs: Sequence[Strided], shape: Ints) -> Ints:
        return tuple(range(len(shape)))

    def samples(self, operands: int) -> Iterator[tuple[list[Ints], Attributes]]:
        ranks = [2 if core else 3 - i for i, core in enumerate(self.cores[:-1])]
        yield [(2,) * rank for rank in ranks], {}


class DistanceGradient(Batched):
    def inputs_for(self, inputs: Sequence[Strided]) -> Sequence[Strided]:
        """With no distances, the gradient is zeros in the shape of `x1`, as PyTorch has it."""
        grad, x1, *_ = inputs
        if 0 not in (*grad.shape, *x1.shape):
            return inputs
        pairs = Strided((*x1.shape[:-1], 0), x1.strides)
        return [pairs, x1, Strided((0, x1.shape[-1]), (0, 0)), pairs]


@dataclass(frozen=True)
class Rows(Arrangement):
    """The attribute `axes` names those of a row. With `collapses`, a row gives one element."""

    collapses: bool

    def arrange(self, tensors: Sequence[Strided], attributes: Attributes) -> Arranged:
        shape, result = tensors[0].shape, tensors[-1].shape
        check(self.collapses or result == shape, f"a parameter enlarges {shape} to {result}")
        axes = _axes(shape, tensors)
        kept, row = (
            _folded(
                [a for i, a in enumerate(axes) if (i in attributes["axes"]) == inside],
                2,
                0,
                len(tensors),
            )
            for inside in (False, True)
        )
        arranged = [_along(kept + row, i) for i in range(len(tensors))]
        rank = len(kept + row)
        if self.collapses:
            arranged[-1] = _along(kept + [_Axis(1, row[0].strides)] * len(row), -1)
        outer, inner = tuple(range(len(kept))), tuple(range(len(kept), rank))
        order = inner + outer if _moves_least(kept, row) else outer + inner
        return Arranged(arranged, [_names("", rank)] * (len(tensors) - 1), {"axes": inner}, order)

    def samples(self, operands: int) -> Iterator[tuple[list[Ints], Attributes]]:
        for axis in (0, 1):
            yield [(2, 2)] * operands, {"axes": (axis,)}


class PerChannel(Arrangement):
    """The first input has channels on axis 1, and the others are one element for each."""

    def arrange(self, tensors: Sequence[Strided], attributes: Attributes) -> Arranged:
        x, *vectors, result = tensors
        check(result.shape == x.shape, f"a parameter enlarges {x.shape} to {result.shape}")
        first, channels, *rest = _axes(x.shape, [x, result])
        outer, *inner = _folded([first, *rest], 3, 0, 2)
        axes, rank = [outer, channels, *inner], 2 + len(inner)
        order = (Format.NHWC if _moves_least([channels], inner) else Format.ND).order(rank)
        shapes = [_names("", rank), *[("n_1",)] * len(vectors)]
        stretched = [_along(_axes(x.shape[1:2], [vector]), 0) for vector in vectors]
        return Arranged([_along(axes, 0), *stretched, _along(axes, 1)], shapes, order=order)

    def samples(self, operands: int) -> Iterator[tuple[list[Ints], Attributes]]:
        for shape in ((2, 2), (2, 2, 2)):
            yield [shape, *[(2,)] * (operands - 1)], {}


class AllButChannels(Arrangement):
    def arrange(self, tensors: Sequence[Strided], attributes: Attributes) -> Arranged:
        x, result = tensors
        axes = _axes(x.shape, [x])
        channels = axes.pop(channel_axis(attributes["data_format"], len(axes)))
        axes = [*_folded(axes, 7, 0, 1), channels]
        return Arranged([_along(axes, 0), result], [_names("", len(axes))], {"data_format": "NHWC"})

    def samples(self, operands: int) -> Iterator[tuple[list[Ints], Attributes]]:
        yield [(2, 2)], {}


class Windows(Arrangement):
    """Filters have a graph for each shape. Channels-last tensors are used with no conversion."""

    def arrange(self, tensors: Sequence[Strided], attributes: Attributes) -> Arranged:
        x, *filters, result = tensors
        last = Format.NHWC.order(len(x.shape))
        shapes: list[tuple[int | str, ...]] = [
            _names("", len(x.shape)),
            *(each.shape for each in filters),
        ]
        if all(Layout(*each).is_dense(last) for each in (x, result)):
            return Arranged(tensors, shapes, order=last, dense=True)
        return Arranged(tensors, shapes)

    def result_order(self, inputs: Sequence[Strided], shape: Ints) -> Ints:
        last = Format.NHWC.order(len(shape))
        is_last = inputs[0].order == last and inputs[0].shape[1] > 1
        return last if is_last else tuple(range(len(shape)))
