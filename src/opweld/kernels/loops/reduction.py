"""What the loop nests of reductions share: a group's passes over its rows, and how totals grow."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from opweld.dsl.values import Val, val
from opweld.dtypes import DType, f32, f64
from opweld.ir import Operation, Size, Value
from opweld.ir.sizes import at_most
from opweld.kernels.core.group import Epilogue
from opweld.kernels.core.registry import Form, form_of, kernel_of
from opweld.kernels.loops.nest import runs_of
from opweld.opset import reduce_sum
from opweld.opset.reductions import MONOIDS

Known = dict[Value, Val]

_LONGEST_FLOAT32_SUM = 256  # terms per lane; longer sums accumulate in float64
_WORTH_SAVING = 10  # cycles per vector


class Monoid(NamedTuple):
    """How a reduction's terms, of the `narrow` dtype, join a total of the `wide` one."""

    combine: Callable[[Val, Val], Val]
    identity: float
    narrow: DType
    wide: DType

    @staticmethod
    def of(op: Operation, terms: Size) -> "Monoid":
        dtype = op.result.dtype.computed
        is_long = op.definition is reduce_sum and not at_most(terms, _LONGEST_FLOAT32_SUM)
        wide = f64 if is_long and dtype is f32 else dtype
        return Monoid(kernel_of(op).emit, MONOIDS[op.definition][1](dtype), dtype, wide)

    def start(self, lanes: int) -> Val:
        return val(self.identity, self.wide, lanes)


class Reduction:
    """A group with reductions. A row is all the points that reduce to one value.

    Reductions that do not depend on each other share a pass over the row. If the result has the
    full shape, one more pass writes it.
    """

    def __init__(self, epilogue: Epilogue) -> None:
        self.epilogue, self.result = epilogue, epilogue.group.result
        self.ops = epilogue.group.having(Form.REDUCTION)
        self.axes = self.ops[0].attributes["axes"]
        fullest = max(epilogue.layouts, key=lambda layout: len(layout.moving_axes))
        order = [axis for axis in fullest.order if epilogue.shape[axis] != 1]
        self.is_innermost = bool(order) and order[-1] in self.axes
        self.kept = runs_of(epilogue, [axis for axis in order if axis not in self.axes])
        self.reduced = runs_of(epilogue, [axis for axis in order if axis in self.axes])
        self._depth: dict[Value, int] = {}  # how many passes must come before each result
        for op in epilogue.group.ops:
            before = max((self._depth.get(x, 0) for x in op.operands), default=0)
            self._depth[op.result] = before + (form_of(op) is Form.REDUCTION)
        self.passes = [
            [op for op in self.ops if self._depth[op.result] == number + 1]
            for number in range(self._depth[self.result])
        ]
        self._roots = [*([op.operands[0] for op in ops] for ops in self.passes), [self.result]]

    def varies(self, value: Value) -> bool:
        """Whether it differs between the points of a row."""
        missing = len(self.epilogue.shape) - value.rank
        return any(axis >= missing and value.shape[axis - missing] != 1 for axis in self.axes)

    def statistics(self, number: int) -> list[Value]:
        """The values, one for each row, that this pass makes known."""
        return [x for x, depth in self._depth.items() if depth == number + 1 and not self.varies(x)]

    def worth_saving(self) -> dict[Value, int]:
        """Costly values that a later pass needs again, each with the pass that computes it."""
        saved: dict[Value, int] = {}
        computed: dict[Value, int] = {}
        for number, roots in enumerate(self._roots):
            for value in reversed(self._depth):  # users first, so that only the last is saved
                if value in computed and value in self._work(roots, saved):
                    producers = filter(None, (x.producer for x in self._work([value], saved)))
                    if sum(kernel_of(op).cost for op in producers) >= _WORTH_SAVING:
                        saved[value] = computed[value]
            computed = dict.fromkeys(self._work(roots, saved), number) | computed
        return saved

    def fits_result(self, value: Value, saved: Mapping[Value, int]) -> bool:
        """Whether a saved value can wait in the result's memory, which an operand may share."""
        later = [x for roots in self._roots[saved[value] + 1 :] for x in roots]
        producers = filter(None, (x.producer for x in self._work(later, saved)))
        read = {*later, *(x for op in producers for x in op.operands)}
        is_alike = value.type == self.result.type and value.dtype.computed is value.dtype
        return len(saved) == 1 and is_alike and read.isdisjoint(self.epilogue.group.leaves)

    def _work(self, roots: Iterable[Value], saved: Iterable[Value]) -> set[Value]:
        """What must be computed at each point, to get the roots."""
        needed, work = set(roots), set[Value]()
        for op in reversed(self.epilogue.group.ops):
            if op.result in needed and op.result not in saved and self.varies(op.result):
                work.add(op.result)
                needed.update(op.operands)
        return work
