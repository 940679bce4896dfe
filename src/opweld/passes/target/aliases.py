"""Alias analysis: following values through their views."""

from collections.abc import Iterator
from dataclasses import replace

from opweld.dsl.layout import Layout
from opweld.ir import Operation, Trait, Value
from opweld.opset import reshape, transpose
from opweld.opset.views import undoing


def view_root(value: Value) -> Value:
    """What a value is a view of, or else the value itself."""
    while value.producer and value.producer.definition.has(Trait.VIEW):
        value = value.producer.operands[0]
    return value


def readers(value: Value) -> Iterator[Operation]:
    """The operations that read a value or any view of it."""
    for op in value.users:
        yield from readers(op.result) if op.definition.has(Trait.VIEW) else [op]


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
