"""Alias analysis: following values through their views."""

from dataclasses import replace

from opweld.dsl.layout import Layout
from opweld.ir import Operation, Trait, Value
from opweld.opset import concat, pad, reshape, transpose
from opweld.opset.indexing import update_slice
from opweld.opset.views import undoing


def view_root(value: Value) -> Value:
    """What a value is a view of, or else the value itself."""
    while value.producer and value.producer.definition.has(Trait.VIEW):
        value = value.producer.operands[0]
    return value


def source_of(value: Value, layout: Layout) -> tuple[Value, Layout]:
    """The earliest value that `value` only rearranges, and the layout that gives it `layout`."""
    earlier: Layout | None = replace(layout, shape=value.shape)
    while earlier:
        layout, op, earlier = earlier, value.producer, None
        if op and op.definition is transpose:
            perm = op.attributes["perm"]
            earlier = layout.transposed(undoing(perm))
        elif op and op.definition is reshape:
            earlier = layout.reshaped(op.operands[0].shape)
        value = op.operands[0] if op and earlier else value
    return value, layout


def parts_of(op: Operation, whole: Layout) -> dict[int, Layout]:
    """Where operands appear in the result, by their indices, if the result's layout is `whole`."""
    attributes, shapes = op.attributes, [x.shape for x in op.operands]
    if op.definition is concat:
        return dict(enumerate(whole.pieces(attributes["axis"], shapes)))
    if op.definition is pad:
        return {0: whole.block(attributes["before"], shapes[0])}
    if op.definition is update_slice:
        part = whole.narrowed(count=shapes[1][attributes["axis"]], **attributes)
        return {0: whole, 1: replace(part, shape=shapes[1])}
    return {}
