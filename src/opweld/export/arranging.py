"""The operators' arrangements as native code: each gives a result's shape and a graph's tensors."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from opweld.dsl.control import loop, when
from opweld.dsl.memory import text
from opweld.dsl.values import Int, Val, Var, bind, maximum, val, where
from opweld.dtypes import i32, i64
from opweld.export.axes import EVERY_AXIS, Axes, append_axis, broadcast, size_at
from opweld.export.failures import NUMBER, require, require_given
from opweld.export.tensors import Tensor
from opweld.ir import Shape, Symbol
from opweld.kernels.core.formats import Format
from opweld.ops import arrangement
from opweld.ops.arrangement import Ints
from opweld.runtime.native import system


class Operand(NamedTuple):
    name: str
    tensor: Tensor
    is_optional: bool


class Arranging(ABC):
    """`shapes` are the graph's, of its operands and its result."""

    def __init__(
        self,
        kind: Any,
        operands: Sequence[Operand],
        shapes: Sequence[Shape],
        given: Mapping[str, Any],
    ) -> None:
        self.kind, self.operands, self.shapes, self.given = kind, operands, shapes, given
        self.inputs = [operand.tensor for operand in operands]

    @abstractmethod
    def shape(self, result: Tensor) -> None:
        """Check the operands, and append the result's axes."""

    @abstractmethod
    def arrange(self, result: Tensor, arranged: Sequence[Tensor]) -> Mapping[Ints, Val]:
        """Append the graph's axes to each tensor. Says when to use each order of axes in memory."""

    def require_rank(self, place: int, rank: int, *, exactly: bool) -> None:
        name, tensor, _ = self.operands[place]
        message = f"{name} has rank {NUMBER}, not {rank}" + " or more" * (not exactly)
        require(tensor.rank == rank if exactly else tensor.rank >= rank, message, tensor.rank)

    def like_first(self, result: Tensor) -> None:
        with loop(self.inputs[0].rank) as axis:
            append_axis(result, self.inputs[0].sizes[axis])

    def axes_of_first(self, tensors: Sequence[Tensor]) -> Axes:
        return Axes.of(self.inputs[0].sizes, self.inputs[0].rank, [(x, 0) for x in tensors])


class Elementwise(Arranging):
    def shape(self, result: Tensor) -> None:
        broadcast([(x, 0) for x in self.inputs], result)

    def arrange(self, result: Tensor, arranged: Sequence[Tensor]) -> Mapping[Ints, Val]:
        axes = Axes.of(result.sizes, result.rank, [(x, 0) for x in (*self.inputs, result)])
        axes = axes.folded(EVERY_AXIS, len(self.shapes[-1]), -1)
        for i, tensor in enumerate(arranged):
            axes.extend(tensor, i)
        return {}


class Batched(Arranging):
    @property
    def cores(self) -> Sequence[int | None]:
        return self.kind.cores if isinstance(self.kind, arrangement.Batched) else (None, None, 1)

    def _own_axes(self, place: int) -> int:
        return self.cores[place] or len(self.shapes[place])

    def shape(self, result: Tensor) -> None:
        for i, (_, tensor, is_optional) in enumerate(self.operands):
            if not is_optional:
                self.require_rank(i, self._own_axes(i), exactly=self.cores[i] is None)
            for back in range(1, self._own_axes(i) + 1):
                symbol = self.shapes[i][-back]
                assert isinstance(symbol, Symbol)
                bind(symbol, size_at(tensor, tensor.rank - back))
        broadcast([(x, self._own_axes(i)) for i, x in enumerate(self.inputs)], result)
        for size in self.shapes[-1][-self._own_axes(-1) :]:
            append_axis(result, size)

    def arrange(self, result: Tensor, arranged: Sequence[Tensor]) -> Mapping[Ints, Val]:
        tensors = [(x, self._own_axes(i)) for i, x in enumerate((*self.inputs, result))]
        axes = Axes.of(result.sizes, result.rank - self._own_axes(-1), tensors)
        axes = axes.folded(EVERY_AXIS, len(self.shapes[-1]) - self._own_axes(-1), -1)
        for i, (tensor, core) in enumerate(tensors):
            if self.cores[i] is not None:
                axes.extend(arranged[i], i, stretched=False)
            for back in range(core, 0, -1):
                axis = tensor.rank - back
                stride = where(axis >= 0, tensor.strides[where(axis >= 0, axis, 0)], 0)
                append_axis(arranged[i], size_at(tensor, axis), stride)
        return {}


class Rows(Arranging):
    def shape(self, result: Tensor) -> None:
        x, (axes, count), row = self.inputs[0], self.given["axes"], Var(0)
        require(count >= 0, f"the count of axes is {NUMBER}", count.to(i64))
        with loop(count.to(i64)) as i:
            require_given(axes, "axes")
            axis = where(axes[i] < 0, axes[i] + x.rank, axes[i])
            message = f"there is no axis {NUMBER} in a tensor of rank {NUMBER}"
            require((axis >= 0) & (axis < x.rank), message, axes[i], x.rank)
            require(row >> axis & 1 == 0, f"axis {NUMBER} is named twice", axis)
            row.set(row | 1 << axis)
        self.row = row.get()
        broadcast([(each, 0) for each in self.inputs], result)
        require(result.rank == x.rank, "a parameter has more axes than the input")
        with loop(x.rank) as axis:
            require(
                result.sizes[axis] == x.sizes[axis], f"a parameter enlarges axis {NUMBER}", axis
            )
            if self.kind.collapses:
                with when(self.row >> axis & 1 != 0):
                    result.sizes[axis] = 1

    def arrange(self, result: Tensor, arranged: Sequence[Tensor]) -> Mapping[Ints, Val]:
        axes = self.axes_of_first([*self.inputs, result])
        kept, row = axes.folded(~self.row, 2, 0), axes.folded(self.row, 2, 0)
        for i, tensor in enumerate(arranged):
            kept.extend(tensor, i)
            if self.kind.collapses and i == len(self.inputs):
                append_axis(tensor, 1)
                append_axis(tensor, 1)
            else:
                row.extend(tensor, i)
        across = kept.moves_least(row)
        return {(2, 3, 0, 1): across, (0, 1, 2, 3): ~across}


class PerChannel(Arranging):
    def shape(self, result: Tensor) -> None:
        self.require_rank(0, 2, exactly=False)
        channels = self.inputs[0].sizes[1]
        for i, (name, vector, _) in enumerate(self.operands[1:], 1):
            self.require_rank(i, 1, exactly=True)
            message = f"{name} has {NUMBER} elements, for {NUMBER} channels"
            require(vector.sizes[0] == channels, message, vector.sizes[0], channels)
        self.like_first(result)

    def arrange(self, result: Tensor, arranged: Sequence[Tensor]) -> Mapping[Ints, Val]:
        axes = self.axes_of_first([self.inputs[0], result])
        others, channels = axes.folded(~(1 << 1), 3, 0), axes.folded(1 << 1, 1, 0)
        for i, tensor in enumerate((arranged[0], arranged[-1])):
            for table, axis in ((others, 0), (channels, 0), (others, 1), (others, 2)):
                append_axis(tensor, table[axis][0], table.stride(axis, i))
        for vector, tensor in zip(self.inputs[1:], arranged[1:-1], strict=True):
            tensor.become(vector)
        last = channels.moves_least(others)
        return {Format.NHWC.order(4): last, Format.ND.order(4): ~last}


class AllButChannels(Arranging):
    def shape(self, result: Tensor) -> None:
        self.require_rank(0, 2, exactly=False)
        require_given(format := self.given["data_format"], "data_format")
        first, last = (
            system.call("strcmp", format, text(x), result=i32) == 0 for x in ("NCHW", "NHWC")
        )
        require(first | last, 'data_format is not "NHWC" or "NCHW"')
        self.channel: Int = where(first, 1, self.inputs[0].rank - 1)
        append_axis(result, self.inputs[0].sizes[self.channel])

    def arrange(self, result: Tensor, arranged: Sequence[Tensor]) -> Mapping[Ints, Val]:
        axes, channel = self.axes_of_first(self.inputs), 1 << val(self.channel)
        axes.folded(~channel, len(self.shapes[0]) - 1, 0).extend(arranged[0], 0)
        axes.folded(channel, 1, 0).extend(arranged[0], 0)
        arranged[1].become(result)
        return {}


class Windows(Arranging):
    def shape(self, result: Tensor) -> None:
        for i in range(len(self.inputs)):
            self.require_rank(i, len(self.shapes[i]), exactly=True)
        for axis, symbol in enumerate(self.shapes[0]):
            assert isinstance(symbol, Symbol)
            bind(symbol, self.inputs[0].sizes[axis])
        for size in self.shapes[-1]:
            append_axis(result, maximum(val(size), 0))

    def arrange(self, result: Tensor, arranged: Sequence[Tensor]) -> Mapping[Ints, Val]:
        for tensor, source in zip(arranged, (*self.inputs, result), strict=True):
            tensor.become(source)
        last = Format.NHWC.order(len(self.shapes[0]))
        is_last = self.inputs[0].permuted(last).is_dense() & result.permuted(last).is_dense()
        return {last: is_last, (): ~is_last}


NATIVE: Mapping[type[arrangement.Arrangement], type[Arranging]] = {
    arrangement.Elementwise: Elementwise,
    arrangement.MatrixAndVector: Batched,
    arrangement.Batched: Batched,
    arrangement.DistanceGradient: Batched,
    arrangement.Rows: Rows,
    arrangement.PerChannel: PerChannel,
    arrangement.AllButChannels: AllButChannels,
    arrangement.Windows: Windows,
}
