"""Loops that count their trips, and stack something from each."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, repeat

from opweld.dtypes import i64
from opweld.ir import Block, Shape, Size, Value
from opweld.ir.sizes import symbols_in
from opweld.opset.control import loop
from opweld.opset.elementwise import less
from opweld.opset.indexing import concat, filled
from opweld.opset.sources import literal, tensor_of
from opweld.opset.views import reshape, unsqueeze

Values = Sequence[Value]


def stacking_loop(
    condition: Value,
    initial: Values,
    body: Callable[..., tuple[Value, Values, Values]],
    declared: Sequence[Shape] = (),
) -> tuple[Values, Values]:
    """The last carried values, and the stacks.

    `body(trip, *carried)` gives whether to go on, the next carried values, and an item for each
    stack. Without a trip, a size of the items that only a trip could tell is as `declared`, or 0.
    """
    items: list[Value] = []

    def step(trip: Value, *values: Value) -> list[Value]:
        goes_on, carried, items[:] = body(trip, *values[: len(initial)])
        return [goes_on, trip + 1, *carried, *map(_pushed, values[len(initial) :], items)]

    start = [literal(0, i64), *initial]
    results = loop(condition, start, step)
    if items:  # that first loop has shown their types, and is now dead code
        results = loop(condition, [*start, *_empty_stacks(results[0], items, declared)], step)
    return results[1 : len(start)], results[len(start) :]


def scan(
    count: Size,
    initial: Values,
    body: Callable[..., tuple[Values, Values]],
    declared: Sequence[Shape] = (),
) -> tuple[Values, Values]:
    """A `stacking_loop` of `count` trips."""
    if count == 1:
        carried, items = body(literal(0, i64), *initial)
        return carried, [unsqueeze(item, [0]) for item in items]
    trips = tensor_of(count)

    def step(trip: Value, *values: Value) -> tuple[Value, Values, Values]:
        return less(trip + 1, trips), *body(trip, *values)

    final, stacks = stacking_loop(less(literal(0, i64), trips), initial, step, declared)
    return final, [reshape(stack, shape=(count, *stack.shape[1:])) for stack in stacks]


def _empty_stacks(result: Value, items: Values, declared: Sequence[Shape]) -> Iterator[Value]:
    assert result.producer is not None
    (body,) = result.producer.blocks
    for item, shape in zip(items, chain(declared, repeat(())), strict=False):
        yield filled((0, *seen_from_outside(body, item.shape, shape)), 0, item.dtype)


def seen_from_outside(block: Block, shape: Shape, declared: Shape = ()) -> Shape:
    """Each size that only the block can tell is as `declared`, or 0."""
    inner = {*block.defines, *(symbol for op in block.walk() for symbol in op.defines)}
    pairs = zip(shape, declared if len(declared) == len(shape) else (0,) * len(shape), strict=True)
    return tuple(size if inner.isdisjoint(symbols_in(size)) else other for size, other in pairs)


def _pushed(stack: Value, item: Value) -> Value:
    like_item = reshape(stack, shape=(stack.shape[0], *item.shape))
    return concat(like_item, unsqueeze(item, [0]), axis=0)
