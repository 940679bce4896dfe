"""Paddle's `if` and `while` as regions, where a variable may have no value on some paths."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from opweld import opset
from opweld.dtypes import boolean
from opweld.formats.common.control import branch_or_variant
from opweld.formats.common.size_operands import scalar
from opweld.formats.paddle.table import Blank, Item
from opweld.ir import TensorType, Value, check, current_builder
from opweld.opset.indexing import filled
from opweld.opset.loops import seen_from_outside

Body = Callable[..., Sequence[Item]]


class _TypeFound(Exception):
    pass


class _Passed:
    """The variables that cross a region's edge. Where one is blank, zeros take its place.

    Their type is that which it has on another path, so finding that means tracing again.
    """

    def __init__(self, count: int) -> None:
        self._types: list[TensorType | None] = [None] * count
        self._blanks: dict[int, Blank] = {}

    def tensors(self, items: Sequence[Item], *, is_inside: bool = True) -> list[Value]:
        check(len(items) == len(self._types), f"expected {len(self._types)} values of a block")
        block, is_stale = current_builder().block, False
        for place, item in enumerate(items):
            check(not isinstance(item, list), "a list of tensors cannot pass through a block")
            if isinstance(item, Value) and not self._types[place]:
                shape = seen_from_outside(block, item.shape) if is_inside else item.shape
                self._types[place] = TensorType(item.dtype, shape)
                is_stale |= place in self._blanks
            elif isinstance(item, Blank):
                self._blanks[place] = item
        if is_stale:
            raise _TypeFound
        return [_tensor(item, type) for item, type in zip(items, self._types, strict=True) if type]

    def items(self, tensors: Sequence[Value]) -> list[Item]:
        rest = iter(tensors)
        return [next(rest) if type else self._blanks[i] for i, type in enumerate(self._types)]

    def through(self, build: Callable[[], Sequence[Value]]) -> list[Item]:
        while True:
            with suppress(_TypeFound):
                return self.items(build())


def _tensor(item: Item, type: TensorType) -> Value:
    if isinstance(item, Value):
        return item
    return filled((0, *type.shape[1:]) if item is Blank.EMPTY_ARRAY else type.shape, 0, type.dtype)


def _condition(item: Item) -> Value:
    check(isinstance(item, Value), f"the condition is {item!r}, not a tensor")
    assert isinstance(item, Value)
    return scalar(item, boolean)


def branch(condition: Item, count: int, if_true: Body, if_false: Body) -> Sequence[Item]:
    passed = _Passed(count)

    def both(holds: Value, first: Body, second: Body) -> Sequence[Item]:
        sides = (lambda: passed.tensors(first()), lambda: passed.tensors(second()))
        return passed.through(lambda: opset.branch(holds, *sides))

    return branch_or_variant(_condition(condition), if_true, if_false, both)


def loop(condition: Item, initial: Sequence[Item], body: Body) -> Sequence[Item]:
    passed = _Passed(len(initial))

    def trip(*tensors: Value) -> list[Value]:
        results = body(*passed.items(tensors))
        check(results, "its body must give a condition")
        return [_condition(results[0]), *passed.tensors(results[1:])]

    return passed.through(
        lambda: opset.loop(_condition(condition), passed.tensors(initial, is_inside=False), trip)
    )
