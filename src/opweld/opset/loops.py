"""Loops that count their trips, and stack something from each."""

from collections.abc import Callable, Sequence
from itertools import chain, repeat

from opweld.dtypes import i64
from opweld.ir import Block, Shape, Size, Symbol, TensorType, Value, current_builder
from opweld.ir.sizes import symbols_in
from opweld.opset.control import loop_around, traced_body
from opweld.opset.elementwise import less
from opweld.opset.indexing import concat, filled, update_slice
from opweld.opset.sources import literal, size_of, tensor_of
from opweld.opset.views import reshape, unsqueeze

Values = Sequence[Value]


def stacking_loop(
    condition: Value,
    initial: Values,
    body: Callable[..., tuple[Value, Values, Values]],
    declared: Sequence[Shape] = (),
    count: Size | None = None,
) -> tuple[Values, Values]:
    """The last carried values, and the stacks. `count` is the number of trips, if that is known.

    `body(trip, *carried)` gives whether to go on, the next carried values, and an item for each
    stack. Without a trip, a size of the items that only a trip could tell is as `declared`, or 0.
    """
    items: list[Value] = []

    def step(trip: Value, *values: Value) -> list[Value]:
        goes_on, carried, items[:] = body(trip, *values)
        return [goes_on, trip + 1, *carried]

    start = [literal(0, i64), *initial]
    block, stacks = traced_body(start, step), list[Value]()
    for item, shape in zip(items, chain(declared, repeat(())), strict=False):
        if count is not None and seen_from_outside(block, item.shape) == item.shape:
            stacks.append(_fixed_stack(block, item, count))
        else:
            stacks.append(_growing_stack(block, item, shape))
    results = loop_around(block, condition, [*start, *stacks])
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

    final, stacks = stacking_loop(less(literal(0, i64), trips), initial, step, declared, count)
    return final, [reshape(stack, shape=(count, *stack.shape[1:])) for stack in stacks]


def _growing_stack(body: Block, item: Value, declared: Shape) -> Value:
    """Have a loop's body append the item to one more value. Returns that value's start."""
    empty = filled((0, *seen_from_outside(body, item.shape, declared)), 0, item.dtype)
    sizes = zip(item.shape, empty.shape[1:], strict=True)
    shape = (Symbol.fresh(), *(size if size == first else Symbol.fresh() for size, first in sizes))
    body.defines += tuple(size for size in symbols_in(shape) if size not in symbols_in(item.shape))
    _carry(body, TensorType(item.dtype, shape), lambda stack: _pushed(stack, item))
    return empty


def _fixed_stack(body: Block, item: Value, count: Size) -> Value:
    """The same with room for every trip from the start, so that nothing is allocated."""

    def put(stack: Value) -> Value:
        trip = size_of(body.arguments[0], signed=False)
        return update_slice(stack, unsqueeze(item, [0]), axis=0, start=trip)

    blank = filled((count, *item.shape), 0, item.dtype)
    _carry(body, blank.type, put)
    return blank


def _carry(body: Block, type: TensorType, step: Callable[[Value], Value]) -> None:
    value, yielded = Value(type, body), list(body.yielded)
    body.arguments += (value,)
    body.terminator.erase()
    current_builder().fill(body, lambda *_: [*yielded, step(value)])


def seen_from_outside(block: Block, shape: Shape, declared: Shape = ()) -> Shape:
    """Each size that only the block can tell is as `declared`, or 0."""
    inner = {*block.defines, *(symbol for op in block.walk() for symbol in op.defines)}
    pairs = zip(shape, declared if len(declared) == len(shape) else (0,) * len(shape), strict=True)
    return tuple(size if inner.isdisjoint(symbols_in(size)) else other for size, other in pairs)


def _pushed(stack: Value, item: Value) -> Value:
    like_item = reshape(stack, shape=(stack.shape[0], *item.shape))
    return concat(like_item, unsqueeze(item, [0]), axis=0)
