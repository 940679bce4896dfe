"""Applies an arrangement in Python, to tensors whose shapes the type rule has accepted."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from opweld.dsl.layout import Layout
from opweld.ir import check
from opweld.kernels.core.formats import Format
from opweld.ops.arrange.roles import Arrangement, Attributes, Ints, Role, Selection
from opweld.opset.channels import channel_axis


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
    attributes: Attributes  # those that the arrangement has changed
    order: Ints  # the order in memory of the axes of each tensor that has this rank
    dense: bool = False  # whether the first input and the result lie in that order with no gaps


class _Axis(NamedTuple):
    size: int
    strides: tuple[int | None, ...]  # in each tensor; None in one that is broadcast along it

    def size_in(self, tensor: int) -> int:
        return 1 if self.strides[tensor] is None else self.size

    def stride_in(self, tensor: int) -> int:
        return self.strides[tensor] or 0


def arrange(how: Arrangement, tensors: Sequence[Strided], attributes: Attributes) -> Arranged:
    roles, x, result = how.roles(len(tensors) - 1), tensors[0], tensors[-1]
    if how.selection and how.result is Role.ELEMENTS:
        check(result.shape == x.shape, f"a parameter enlarges {x.shape} to {result.shape}")
    # How many axes each tensor has before its core. If negative, core axes are missing.
    cuts = [
        len(shape) - role.core_rank(len(shape))
        for (shape, _), role in zip(tensors, roles, strict=True)
    ]
    axes = _axes(tensors, cuts, how.lead)
    selected = _selected(how.selection, attributes, len(axes))

    def merge_group(is_selected: bool, count: int) -> list[_Axis]:
        group = [axis for i, axis in enumerate(axes) if (i in selected) == is_selected]
        return _merge_axes(group, count, how.lead, len(tensors))

    merged, arranged = how.merge(merge_group), list(tensors)
    for i, ((shape, strides), role, cut) in enumerate(zip(tensors, roles, cuts, strict=True)):
        if role.is_merged:
            sizes, steps = merged.axes_in(i, role)
            start, missing = max(cut, 0), (1,) * -cut
            arranged[i] = Strided(
                (*sizes, *missing, *shape[start:]), (*steps, *missing, *strides[start:])
            )
        elif role is Role.CHANNELS and shape != (channels := x.shape[selected[0]],):
            arranged[i] = Strided((channels,), (0,))  # one element stands for every channel
    shapes = [
        shape if role is Role.FILTERS else _names(i, role, len(shape), merged.selected)
        for i, ((shape, _), role) in enumerate(zip(arranged[:-1], roles, strict=False))
    ]
    if how.result is Role.IMAGE:
        last = Format.NHWC.order(len(x.shape))
        if all(Layout(*each).is_dense(last) for each in (x, result)):
            return Arranged(arranged, shapes, merged.attributes, last, dense=True)
    order = next((order for order, fits in merged.orders().items() if fits), ())
    return Arranged(arranged, shapes, merged.attributes, order)


def result_order(how: Arrangement, inputs: Sequence[Strided], shape: Ints) -> Ints:
    """The order in memory for a new result's axes. It follows the inputs where it can."""
    row_major = tuple(range(len(shape)))
    if how.result is Role.IMAGE:
        last = Format.NHWC.order(len(shape))
        return last if inputs[0].order == last and inputs[0].shape[1] > 1 else row_major
    if how.result not in (Role.ELEMENTS, Role.REDUCED):
        return row_major
    alike = [x for x in inputs if len(x.shape) == len(shape)]
    fullest = max(alike, key=lambda x: len(Layout(*x).moving_axes), default=None)
    return fullest.order if fullest else row_major


def _selected(selection: Selection | None, attributes: Attributes, rank: int) -> Ints:
    if selection is Selection.AXES:
        return tuple(attributes["axes"])
    if selection is Selection.DATA_FORMAT:
        return (channel_axis(attributes["data_format"], rank),)
    return (1,) if selection is Selection.AXIS_1 else ()


def _axes(tensors: Sequence[Strided], cuts: Sequence[int], lead: int) -> list[_Axis]:
    """Those before the core of tensor `lead`. The other tensors line up with it at their cores."""
    axes = []
    for back in range(cuts[lead], 0, -1):
        size = tensors[lead].shape[cuts[lead] - back]
        steps = [
            strides[cut - back] if back <= cut and shape[cut - back] == size else None
            for (shape, strides), cut in zip(tensors, cuts, strict=True)
        ]
        axes.append(_Axis(size, tuple(steps)))
    return axes


def _merge_axes(axes: Sequence[_Axis], count: int, lead: int, tensors: int) -> list[_Axis]:
    """At least `count` axes that visit the same elements, in the memory order of tensor `lead`."""
    merged: list[_Axis] = []
    for axis in sorted(axes, key=lambda axis: -abs(axis.stride_in(lead))):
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


@cache
def _names(tensor: int, role: Role, rank: int, selected: Ints) -> tuple[str, ...]:
    """Stored manifests hold these names. Tensors that share a name have the same size there."""
    prefix = tensor if role in (Role.VECTORS, Role.MATRICES, Role.WHOLE) else ""
    axes = selected if role is Role.CHANNELS else range(rank)
    return tuple(f"n{prefix}_{axis}" for axis in axes)
