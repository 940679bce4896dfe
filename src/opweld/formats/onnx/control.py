"""If and Loop."""

from collections.abc import Iterator, Sequence

from opweld import opset
from opweld.dtypes import boolean, i64
from opweld.formats.onnx.translation import Subgraph, translates
from opweld.ir import Value
from opweld.ir.sizes import symbols_in
from opweld.opset import literal, logical_and, reshape


@translates("If")
def branch(condition: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> Sequence[Value]:
    decided = opset.known_scalar(condition)
    if decided is not None:  # the other branch may not even be valid for these shapes
        return then_branch() if decided else else_branch()
    return opset.branch(reshape(condition, shape=()), then_branch, else_branch)


@translates("Loop")
def loop(
    trips: Value | None = None, condition: Value | None = None, *initial: Value, body: Subgraph
) -> Sequence[Value]:
    """The `while` carries the trip number, ONNX's values, and a growing stack per scan output."""
    scanned: list[Value] = []

    def goes_on(trip: Value, still: Value | None) -> Value:
        going = reshape(still, shape=()) if still else literal(True, boolean)
        return logical_and(going, opset.less(trip, reshape(trips, shape=()))) if trips else going

    def step(trip: Value, *carried: Value) -> list[Value]:
        values, stacks = carried[: len(initial)], carried[len(initial) :]
        still, *results = body(trip, literal(True, boolean), *values)
        scanned[:] = results[len(initial) :]
        stacked = map(_pushed, stacks, scanned)
        return [goes_on(trip + 1, still), trip + 1, *results[: len(initial)], *stacked]

    zero = literal(0, i64)
    results = opset.loop(goes_on(zero, condition), [zero, *initial], step)
    if scanned:  # that first loop has shown their types, and is now dead code
        empty = _empty_stacks(results[0], scanned)
        results = opset.loop(goes_on(zero, condition), [zero, *initial, *empty], step)
    return results[1:]


def _empty_stacks(result: Value, items: Sequence[Value]) -> Iterator[Value]:
    """Where only a trip can tell an item's size, the empty stack has 0."""
    assert result.producer is not None
    (body,) = result.producer.blocks
    inner = {*body.defines, *(symbol for op in body.walk() for symbol in op.defines)}
    for item in items:
        shape = (size if inner.isdisjoint(symbols_in(size)) else 0 for size in item.shape)
        yield opset.broadcast_to(literal(0, item.dtype), shape=(0, *shape))


def _pushed(stack: Value, item: Value) -> Value:
    like_item = reshape(stack, shape=(stack.shape[0], *item.shape))
    return opset.concat(like_item, opset.unsqueeze(item, [0]), axis=0)
