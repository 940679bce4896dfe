"""Giving every value a buffer and a layout, and copying where a kernel refuses what it is given."""

from typing import NamedTuple

from opweld.dsl.layout import Layout
from opweld.ir import Block, Builder, Module, Operation, Size, Symbol, Value
from opweld.ir.sizes import estimate, product
from opweld.kernels.group import Group
from opweld.kernels.registry import Form, Format, form_of, kernel_of
from opweld.opset import constant, if_, while_
from opweld.opset.views import copy


class Placement(NamedTuple):
    """A value lies in the buffer of `root`: itself, or the value that it is a view of."""

    root: Value
    layout: Layout


Placements = dict[Value, Placement]


def assign_layouts(module: Module) -> Placements:
    """Inputs have run-time strides. Whatever crosses a block's edge is dense and row-major."""
    assigner = _Assigner()
    for value in module.inputs:
        typical = Layout.dense(value.shape).strides
        strides: list[Size] = [
            0 if size == 1 else Symbol.fresh("stride", signed=True, hint=estimate(stride))
            for size, stride in zip(value.shape, typical, strict=True)
        ]
        assigner.placed[value] = Placement(value, Layout(value.shape, tuple(strides)))
    assigner.block(module.body)
    return assigner.placed


class _Assigner:
    def __init__(self) -> None:
        self.placed: Placements = {}
        self.free_order: set[Value] = set()  # results that their kernel would write in any order

    def block(self, block: Block) -> None:
        for op in block:
            if op is block.last:
                self._hand_over(op, block)
            elif op.definition in (if_, while_):
                self._control(op)
            elif op.definition is constant:
                self._own(op.result)
            elif form_of(op) is Form.VIEW:
                self._view(op)
            elif op.results:
                self._kernel(op)

    def _own(self, value: Value, order: tuple[int, ...] | None = None) -> None:
        self.placed[value] = Placement(value, Layout.dense(value.shape, order))

    def _copy(self, op: Operation, index: int, order: tuple[int, ...]) -> None:
        with Builder.at(op):
            copied = copy(op.operands[index], order=order)
        self._own(copied, order)
        op.set_operand(index, copied)

    def _conform(self, op: Operation, index: int, format: Format) -> None:
        value = op.operands[index]
        order = format.order(value.rank)
        if format is Format.ANY or self.placed[value].layout.is_dense(order):
            return
        if value in self.free_order and len(value.uses) == 1:
            self._own(value, order)
        else:
            self._copy(op, index, order)

    def _view(self, op: Operation) -> None:
        derive = kernel_of(op).emit
        if derive(self.placed[op.operands[0]].layout, **op.attributes) is None:
            self._conform(op, 0, Format.ND)
        root, layout = self.placed[op.operands[0]]
        self.placed[op.result] = Placement(root, derive(layout, **op.attributes))

    def _kernel(self, op: Operation) -> None:
        group = Group(op)
        for index, format in enumerate(group.input_formats):
            self._conform(op, index, format)
        if op.definition is copy:
            self._own(op.result, op.attributes["order"])
        elif group.output_format is not Format.ANY:
            self._own(op.result, group.output_format.order(op.result.rank))
        else:
            peers = [self.placed[x].layout for x in op.operands if x.rank == op.result.rank]
            model = max(peers, key=lambda layout: len(layout.moving_axes), default=None)
            self._own(op.result, model.order if model else None)
            self.free_order.add(op.result)

    def _control(self, op: Operation) -> None:
        for index in range(1, len(op.operands)):  # a loop overwrites the values that it carries
            self._copy(op, index, Format.ND.order(op.operands[index].rank))
        for block in op.blocks:
            for argument in block.arguments:
                self._own(argument)
            self.block(block)
        for result in op.results:
            self._own(result)

    def _hand_over(self, terminator: Operation, block: Block) -> None:
        """Make each yielded value the whole of a buffer that this block fills, and yields once.

        That buffer can then be the receiver's own.
        """
        given: set[Value] = set()
        conditions = 1 if block.parent and block.parent.definition is while_ else 0
        for index in range(conditions, len(terminator.operands)):
            self._conform(terminator, index, Format.ND)
            value = terminator.operands[index]
            root, layout = self.placed[value]
            whole = layout.offset == 0 and product(value.shape) == product(root.shape)
            filled_here = root.producer and root.producer.definition not in (constant, while_)
            if not (whole and filled_here and root.block is block) or root in given:
                self._copy(terminator, index, Format.ND.order(value.rank))
            given.add(self.placed[terminator.operands[index]].root)
