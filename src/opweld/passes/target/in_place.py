"""Changing or growing a value where it lies, instead of copying it."""

from collections import defaultdict
from collections.abc import Collection, Iterator

from opweld.dsl.layout import Layout
from opweld.ir import Builder, Operation, Value
from opweld.ir.sizes import estimate, product
from opweld.kernels.core.registry import Form, form_of
from opweld.opset import concat, constant, narrow, reshape, transpose, while_
from opweld.opset.indexing import append, update_slice
from opweld.opset.views import bounded, provided
from opweld.passes.target.aliases import parts_of
from opweld.passes.target.buffers import Buffers, Order, Placement, Use

_REARRANGING = (reshape, transpose, bounded, provided)  # views that show each element once


def _history(value: Value) -> Iterator[Operation]:
    """The views and updates that lead to a value within one buffer, last first."""
    while (op := value.producer) and form_of(op) in (Form.VIEW, Form.UPDATE):
        yield op
        value = op.operands[0]


def _size(value: Value) -> int:
    return estimate(product(value.shape))


def varies_by_trip(value: Value) -> bool:
    """Whether it is a loop's argument or result, with a size that trips change.

    It then has an allocation of its own, which can grow and change hands.
    """
    is_carried = not value.producer or value.producer.definition is while_
    holder = value.producer or (value.block and value.block.parent)
    return bool(is_carried and holder) and any(size in value.owner.defines for size in value.shape)


def make_room(buffers: Buffers, op: Operation, writable: Collection[Value], cost: int) -> bool:
    """Let an update overwrite its first operand, unless `cost` copies of that would be cheaper.

    What is still to be read from its buffer is saved first. Of the inputs, only those that are
    `writable` may change.
    """
    x = op.operands[0]
    root = buffers.placed[x].root
    is_ours = (
        root.producer.definition is not constant if root.producer else op.parent or root in writable
    )
    views = (each.definition for each in _history(x) if form_of(each) is Form.VIEW)
    if not (is_ours and root.block is op.block and {*views} <= {*_REARRANGING, narrow}):
        return False
    needed: dict[Value, list[Use]] = defaultdict(list)
    for use in buffers.pending_uses(root, op):
        if not (use == (op, 0) or _is_in_its_part(buffers, op, use) or _replaces(use, x)):
            needed[use.value].append(use)
    if needed and sum(map(_size, needed)) >= cost * _size(x):
        return False
    for value, uses in needed.items():
        buffers.copy(uses, op, buffers.placed[value].layout.order)
    return True


def _is_in_its_part(buffers: Buffers, op: Operation, use: Use) -> bool:
    """Whether it is a slice that has been changed in place, and that `op` only puts back."""
    if use != (op, 1) or op.definition is not update_slice:
        return False
    root, layout = buffers.placed[op.operands[0]]
    return buffers.placed[use.value].coincides(Placement(root, parts_of(op, layout)[1]))


def _replaces(use: Use, x: Value) -> bool:
    """Whether the use is an update that ignores the old contents of a slice which `x` lies in."""
    op = use.op
    if op.definition is not update_slice or use.place != 0:
        return False
    region = op.attributes | {"count": op.operands[1].shape[op.attributes["axis"]]}
    return any(
        each.definition is narrow and each.operands[0] is use.value and each.attributes == region
        for each in _history(x)
    )


def carried_order(argument: Value) -> Order:
    """The order of a loop's value in memory: an axis that the loop appends to is outermost."""
    axes = tuple(range(argument.rank))
    for op, place in argument.uses if varies_by_trip(argument) else ():
        if op.definition is concat and place == 0:
            return _leading(op.attributes["axis"], axes)
        if op.definition is while_ and place > 0:
            return carried_order(op.blocks[0].arguments[place - 1])
    return axes


def _leading(axis: int, order: Order) -> Order:
    return (axis, *(each for each in order if each != axis))


def append_in_place(buffers: Buffers, op: Operation) -> bool:
    """Turn a concat onto a loop's value into an `append`, if nothing lies where that writes."""
    x, axis = op.operands[0], op.attributes["axis"]
    root, layout = buffers.placed[x]
    order = _leading(axis, layout.order)
    is_whole = all(
        each.definition in _REARRANGING or form_of(each) is Form.UPDATE for each in _history(x)
    )
    if not (
        varies_by_trip(root) and root.block is op.block and is_whole and layout.is_dense(order)
    ):
        return False
    longest = next((each.result for each in _history(x) if each.definition is append), root)
    if buffers.longest.get(root, root) is not longest:
        return False
    with Builder.at(op):
        op.result.replace_with(grown := append(*op.operands, axis=axis))
    op.erase()
    buffers.longest[root] = grown
    buffers.overwrite(grown, Placement(root, Layout.dense(grown.shape, order)))
    return True


def can_give_away(buffers: Buffers, op: Operation, index: int, order: Order) -> bool:
    """Whether a loop can take over the allocation that an initial value starts."""
    root, layout = buffers.placed[op.operands[index]]
    return (
        varies_by_trip(root)
        and varies_by_trip(op.blocks[0].arguments[index - 1])
        and root.block is op.block
        and layout.offset == 0
        and layout.is_dense(order)
        and buffers.pending_uses(root, op) == [(op, index)]
    )
