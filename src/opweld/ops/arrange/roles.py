"""The roles that tensors' axes can have, and the table of arrangements made from them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol, TypeVar

from opweld.kernels.core.formats import Format

T = TypeVar("T")
Ints = tuple[int, ...]
Attributes = Mapping[str, Any]


class Role(Enum):
    """What a tensor's axes mean. Its core axes come last, and any before them are merged."""

    ELEMENTS = auto()  # no core axes; expanded to the full shape
    REDUCED = auto()  # no core axes; the selected ones have size 1
    VECTORS = auto()  # one core axis, after batch axes that broadcast
    MATRICES = auto()  # two core axes, after batch axes that broadcast
    # These have only core axes.
    WHOLE = auto()  # passed on as it is
    CHANNELS = auto()  # a vector with one element for each channel
    IMAGE = auto()  # [batch, channels, *space]; channels-last has a graph of its own
    FILTERS = auto()  # its shape is compiled in

    @property
    def is_merged(self) -> bool:
        return self in _CORE_RANKS

    def core_rank(self, rank: int) -> int:
        return _CORE_RANKS.get(self, rank)


_CORE_RANKS = {Role.ELEMENTS: 0, Role.REDUCED: 0, Role.VECTORS: 1, Role.MATRICES: 2}


class Selection(Enum):
    """Which axes of the first input are merged separately from the rest."""

    AXES = auto()  # those in the attribute `axes`
    AXIS_1 = auto()  # the channels, on axis 1
    DATA_FORMAT = auto()  # the channels, on the axis that the attribute `data_format` says


class Axis(Protocol):
    """One axis of all the tensors. Its numbers are Python ints, or DSL values in native code."""

    @property
    def size(self) -> Any: ...

    def size_in(self, tensor: int) -> Any:
        """1 in a tensor that is broadcast along it."""

    def stride_in(self, tensor: int) -> Any:
        """0 in a tensor that is broadcast along it."""


class Merged(NamedTuple):
    """The merged axes, as the graph takes them."""

    axes: Sequence[Axis]
    selected: Ints  # positions in `axes`
    attributes: Attributes  # the graph's, where they differ from the call's
    transposed: Ints = ()  # an order in memory, other than row-major, that has its own graph

    def axes_in(self, tensor: int, role: Role) -> tuple[list[Any], list[Any]]:
        """Their sizes and strides in one tensor."""
        expands = role is Role.ELEMENTS
        sizes = [axis.size if expands else axis.size_in(tensor) for axis in self.axes]
        for i in self.selected if role is Role.REDUCED else ():
            sizes[i] = 1
        return sizes, [axis.stride_in(tensor) for axis in self.axes]

    def orders(self) -> dict[Ints, Any]:
        """The condition for using each order: its innermost axis has the shorter stride."""
        if not self.transposed:
            return {}
        inner, last = self.axes[self.transposed[-1]], self.axes[-1]
        is_shorter = abs(inner.stride_in(0)) < abs(last.stride_in(0))
        fits = (inner.size > 1) & (is_shorter | (last.size == 1))
        return {self.transposed: fits, tuple(range(len(self.axes))): fits == 0}


@dataclass(frozen=True)
class Arrangement:
    """How an operator's tensors reach its graph.

    Attributes:
        inputs: the operands' roles. The last one repeats for any further operands.
        count: how many axes the graph has for those that are neither core nor selected.
        examples: operand ranks (the last repeats) and attributes, one for each usual graph.
    """

    inputs: Sequence[Role]
    result: Role
    count: int = 0
    selection: Selection | None = None
    examples: Sequence[tuple[Ints, Attributes]] = ()

    def roles(self, operands: int) -> list[Role]:
        return [*_extended(self.inputs, operands), self.result]

    def samples(self, operands: int) -> Iterator[tuple[list[Ints], Attributes]]:
        for ranks, attributes in self.examples:
            yield [(2,) * rank for rank in _extended(ranks, operands)], attributes

    @property
    def lead(self) -> int:
        """The tensor whose shape gives the axes to merge, and whose strides sort them."""
        return 0 if self.selection else -1

    def merge(self, merge_group: Callable[[bool, int], Sequence[Axis]]) -> Merged:
        """`merge_group(selected, count)` merges the selected axes, or the rest, to that count."""
        rest = merge_group(False, self.count)
        match self.selection:
            case None:
                return Merged(rest, (), {})
            case Selection.AXES:
                axes = [*rest, *merge_group(True, 2)]
                row = tuple(range(len(rest), len(axes)))
                return Merged(axes, row, {"axes": row}, (*row, *range(len(rest))))
            case Selection.AXIS_1:
                axes = [rest[0], *merge_group(True, 1), *rest[1:]]
                return Merged(axes, (1,), {}, Format.NHWC.order(len(axes)))
            case Selection.DATA_FORMAT:
                return Merged([*rest, *merge_group(True, 1)], (len(rest),), {"data_format": "NHWC"})


def _extended(items: Sequence[T], count: int) -> list[T]:
    return [*items, *[items[-1]] * count][:count]


_EACH_AXIS = [((2,), {"axes": (axis,)}) for axis in (0, 1)]

ELEMENTWISE = Arrangement([Role.ELEMENTS], Role.ELEMENTS, 4, examples=[((1,), {})])
MATRIX_VECTOR = Arrangement([Role.WHOLE], Role.WHOLE, examples=[((2, 1), {})])
BATCHED_MATRICES = Arrangement([Role.MATRICES], Role.MATRICES, 4, examples=[((2,), {})])
LINEAR = Arrangement([Role.VECTORS, Role.WHOLE], Role.VECTORS, 1, examples=[((2, 2, 1), {})])
ROW_WISE = Arrangement([Role.ELEMENTS], Role.ELEMENTS, 2, Selection.AXES, _EACH_AXIS)
REDUCTION = Arrangement([Role.ELEMENTS], Role.REDUCED, 2, Selection.AXES, _EACH_AXIS)
PER_CHANNEL = Arrangement(
    [Role.ELEMENTS, Role.CHANNELS], Role.ELEMENTS, 3, Selection.AXIS_1, [((2, 1), {}), ((3, 1), {})]
)
TO_CHANNELS = Arrangement([Role.ELEMENTS], Role.CHANNELS, 7, Selection.DATA_FORMAT, [((2,), {})])
WINDOWED = Arrangement([Role.IMAGE, Role.FILTERS], Role.IMAGE)
