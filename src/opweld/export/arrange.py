"""Applies an operator's arrangement in native code, as `ops.arrange.interpreter` does in Python.

A C program has no type rule to run, so this also checks the operands and gives the result's shape.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from opweld.dsl.control import loop, when
from opweld.dsl.memory import Ptr, text
from opweld.dsl.values import Val, Var, bind, maximum, val, where
from opweld.dtypes import i32, i64
from opweld.export.axes import Axes, Axis, append_axis, broadcast, size_at
from opweld.export.errors import NUMBER, require, require_non_null
from opweld.export.tensors import Tensor
from opweld.ir import Shape, Symbol
from opweld.kernels.core.formats import Format
from opweld.ops.arrange.roles import Arrangement, Ints, Role, Selection
from opweld.runtime.native import system


class Operand(NamedTuple):
    name: str
    tensor: Tensor
    is_optional: bool


class Arranger:
    """Call `infer_shape`, then `arrange`. `shapes` are the graph's operands' and result's."""

    def __init__(
        self, how: Arrangement, operands: Sequence[Operand], shapes: Sequence[Shape]
    ) -> None:
        self._how, self._operands, self._shapes = how, operands, shapes
        self._inputs, self._roles = [each.tensor for each in operands], how.roles(len(operands))
        self._cores = list(map(Role.core_rank, self._roles, map(len, shapes)))
        self._selected = val(0)  # a bit mask of axes

    def infer_shape(self, result: Tensor, attributes: Mapping[str, Any]) -> None:
        """Check the operands, and append the result's axes."""
        how, x = self._how, self._inputs[0]
        if how.selection is Selection.AXES:
            axes, count = attributes["axes"]
            self._selected = _axis_bits(axes, count, x.rank)
        elif how.selection:
            _require_rank(self._operands[0], 2, exactly=False)
            is_named = how.selection is Selection.DATA_FORMAT
            axis = _channel_axis(attributes["data_format"], x.rank) if is_named else val(1)
            self._selected, self._channels = 1 << axis, x.sizes[axis]
        for i in range(len(self._operands)):
            self._read_core(i)
        if how.result is Role.CHANNELS:
            append_axis(result, self._channels)
            return
        broadcast(list(zip(self._inputs, self._cores, strict=False)), result)
        for back in range(self._cores[-1], 0, -1):
            append_axis(result, maximum(self._shapes[-1][-back], 0))
        if how.selection is Selection.AXES:
            require(result.rank == x.rank, "a parameter has more axes than the input")
            with loop(x.rank) as axis:
                message = f"a parameter enlarges axis {NUMBER}"
                require(result.sizes[axis] == x.sizes[axis], message, axis)
        if how.result is Role.REDUCED:
            with loop(x.rank) as axis, when(self._selected >> axis & 1 != 0):
                result.sizes[axis] = 1

    def _read_core(self, index: int) -> None:
        """Check an operand's core axes, and bind the graph's symbols to their sizes."""
        operand, role, core = self._operands[index], self._roles[index], self._cores[index]
        name, tensor, is_optional = operand
        if core and not is_optional:
            _require_rank(operand, core, exactly=not role.is_merged)
        if role is Role.CHANNELS:
            message = f"{name} has {NUMBER} elements, for {NUMBER} channels"
            require(tensor.sizes[0] == self._channels, message, tensor.sizes[0], self._channels)
        for back in range(1, core + 1):
            if isinstance(symbol := self._shapes[index][-back], Symbol):
                bind(symbol, size_at(tensor, tensor.rank - back))

    def arrange(self, result: Tensor) -> tuple[list[Tensor], Mapping[Ints, Val]]:
        """The tensors as the graph takes them, and the condition for each order in memory."""
        how, tensors = self._how, list(zip((*self._inputs, result), self._cores, strict=True))
        lead, lead_core = tensors[how.lead]
        axes = Axes.of(lead.sizes, lead.rank - lead_core, tensors)

        def merge_group(is_selected: bool, count: int) -> list[Axis]:
            return axes.merged_axes(
                self._selected if is_selected else ~self._selected, count, how.lead
            )

        merged, arranged = how.merge(merge_group), []
        for i, (tensor, core) in enumerate(tensors):
            role = self._roles[i]
            sizes, strides = merged.axes_in(i, role) if role.is_merged else ([], [])
            for back in range(core, 0, -1):
                axis = tensor.rank - back
                sizes.append(size_at(tensor, axis))
                strides.append(where(axis >= 0, tensor.strides[maximum(axis, 0)], 0))
            arranged.append(tensor.viewed(sizes, strides))
        if how.result is not Role.IMAGE:
            return arranged, merged.orders()
        last = Format.NHWC.order(len(self._shapes[0]))
        is_last = self._inputs[0].permuted(last).is_dense() & result.permuted(last).is_dense()
        return arranged, {last: is_last, (): ~is_last}


def _require_rank(operand: Operand, rank: int, *, exactly: bool) -> None:
    name, tensor, _ = operand
    message = f"{name} has rank {NUMBER}, not {rank}" + " or more" * (not exactly)
    require(tensor.rank == rank if exactly else tensor.rank >= rank, message, tensor.rank)


def _axis_bits(axes: Ptr, count: Val, rank: Val) -> Val:
    bits = Var(0)
    require(count >= 0, f"the count of axes is {NUMBER}", count.to(i64))
    with loop(count.to(i64)) as i:
        require_non_null(axes, "axes")
        axis = where(axes[i] < 0, axes[i] + rank, axes[i])
        message = f"there is no axis {NUMBER} in a tensor of rank {NUMBER}"
        require((axis >= 0) & (axis < rank), message, axes[i], rank)
        require(bits >> axis & 1 == 0, f"axis {NUMBER} is named twice", axis)
        bits.set(bits | 1 << axis)
    return bits.get()


def _channel_axis(format: Ptr, rank: Val) -> Val:
    require_non_null(format, "data_format")
    first, last = (
        system.call("strcmp", format, text(x), result=i32) == 0 for x in ("NCHW", "NHWC")
    )
    require(first | last, 'data_format is not "NHWC" or "NCHW"')
    return where(first, 1, rank - 1)
