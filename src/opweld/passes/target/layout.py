"""Layout assignment: a buffer and strides for each value, and copies where kernels need them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from opweld.dsl.layout import Layout
from opweld.ir import Block, Builder, Module, Operation, Shape, Symbol, Value, yield_
from opweld.ir.sizes import estimate, product, symbols_in
from opweld.kernels.core.formats import Format
from opweld.kernels.core.group import Group
from opweld.kernels.core.registry import Form, form_of, kernel_of, reselect
from opweld.opset import concat, constant, if_, while_
from opweld.opset.indexing import append
from opweld.opset.views import copy
from opweld.passes.target.aliases import readers, source_of, view_root

_ADDRESSING = (Form.POINT, Form.ANCHOR, Form.WHOLE)  # kernels that index operands themselves


class Placement(NamedTuple):
    """A value lies in the buffer of `root`: itself, or the value that it is a view of."""

    root: Value
    layout: Layout


Placements = dict[Value, Placement]


class CallingConvention(NamedTuple):
    """How a caller hands tensors over, by the indices of the module's inputs and outputs.

    An output with a destination is written into that input, and stops being an output.
    """

    layouts: Mapping[int, Layout] = {}  # an input without one may have any strides
    destinations: Mapping[int, int] = {}
    trusted: bool = False  # the caller guarantees dtypes, ranks, strides and static sizes


ANY_STRIDES = CallingConvention()


def any_strides(shape: Shape, order: Sequence[int] | None = None) -> Layout:
    """A layout with run-time strides. Code for it is fastest if they follow `order`."""
    strides = (
        0 if size == 1 else Symbol.fresh("stride", signed=True, hint=estimate(stride))
        for size, stride in zip(shape, Layout.dense(shape, order).strides, strict=True)
    )
    return Layout(shape, tuple(strides))


def assign_layouts(module: Module, calling: CallingConvention = ANY_STRIDES) -> Placements:
    """Place every value. One that crosses a block's boundary is dense and row-major."""
    assigner = _Assigner()
    for i, value in enumerate(module.inputs):
        layout = calling.layouts.get(i) or any_strides(value.shape)
        assigner.placed[value] = Placement(value, layout)
    for index, place in calling.destinations.items():
        destination, layout = assigner.placed[module.inputs[place]]
        value, layout = source_of(module.outputs[index], layout)
        assigner.preferred_placements.setdefault(value, Placement(destination, layout))
    assigner.operations(module.body)
    if calling.destinations:
        assigner.deliver(module, calling.destinations)
    assigner.hand_over(module.body)
    return assigner.placed


def _ends_innermost(layout: Layout) -> bool:
    return layout.order[-1:] == (len(layout.shape) - 1,)


class _Assigner:
    def __init__(self) -> None:
        self.placed: Placements = {}
        self.free_order: set[Value] = set()  # results that their kernel would write in any order
        self.preferred_placements: Placements = {}  # results, placed in their destinations

    def operations(self, block: Block) -> None:
        for op in list(block)[:-1]:
            if op.definition in (if_, while_):
                self._control(op)
            elif op.definition is constant:
                self._own(op.result)
            elif form_of(op) is Form.VIEW:
                self._view(op)
            elif op.results:
                self._kernel(self._as_append(op) or op)

    def _as_append(self, op: Operation) -> Operation | None:
        """Turn a concat onto a loop-carried value into an append, which does not copy the rest."""
        if op.definition is not concat or op.attributes["axis"] or len(op.operands) != 2:
            return None
        (root, layout), (other, _) = (self.placed[x] for x in op.operands)
        block = op.block
        if not (block and block.parent and root in block.arguments and root is not other):
            return None
        is_whole = layout.is_dense() and layout.offset == 0 and layout.shape[0] == root.shape[0]
        grows = root.shape[0] in block.defines and root.shape[0] in symbols_in(op.result.shape)
        if not (is_whole and grows) or any(x.position > op.position for x in readers(root)):
            return None
        with Builder.at(op):
            op.result.replace_with(grown := append(*op.operands))
        op.erase()
        return grown.producer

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
        if self.placed[value].layout.is_dense(order):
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
        operands = dict(zip(group.leaves, op.operands, strict=True))
        for each in group.having(*_ADDRESSING):
            reselect(each, [Format.of(self.placed[operands[x]].layout) for x in each.operands])
        for index, format in enumerate(group.input_formats):
            if format:
                self._conform(op, index, format)
        if op.definition is copy:
            self._own(op.result, op.attributes["order"])
        elif group.output_format:
            self._own(op.result, group.output_format.order(op.result.rank))
        else:
            peers = [self.placed[x].layout for x in op.operands if x.rank == op.result.rank]
            if group.having(Form.ANCHOR):  # whose vectors run along the last axis
                peers = [x for x in peers if x.shape == op.result.shape and _ends_innermost(x)]
            model = max(peers, key=lambda layout: len(layout.moving_axes), default=None)
            self._own(op.result, model.order if model else None)
            self.free_order.add(op.result)
        self._claim(op, group)

    def _control(self, op: Operation) -> None:
        for index in range(1, len(op.operands)):  # a loop overwrites the values that it carries
            self._copy(op, index, Format.ND.order(op.operands[index].rank))
        for block in op.blocks:
            for argument in block.arguments:
                self._own(argument)
            self.operations(block)
            self.hand_over(block)
        for result in op.results:
            self._own(result)

    def _claim(self, op: Operation, group: Group) -> None:
        """Have a kernel write straight into the destination of its result, if it can."""
        if op.result not in self.preferred_placements:
            return
        destination, layout = preferred = self.preferred_placements[op.result]
        fixed = op.result not in self.free_order and not layout.is_dense(
            self.placed[op.result].layout.order
        )
        crosswise = (
            group.having(Form.ANCHOR) and not group.output_format and not _ends_innermost(layout)
        )
        if (
            fixed
            or crosswise
            or any(reader.position > op.position for reader in readers(destination))
        ):
            return
        pinned = {x for each in group.having(*_ADDRESSING) for x in each.operands}
        for leaf, operand in zip(group.leaves, op.operands, strict=True):
            if self.placed[operand].root is destination and (
                leaf in pinned or self.placed[operand] != preferred
            ):
                return
        self.placed[op.result] = preferred
        self.free_order.discard(op.result)

    def deliver(self, module: Module, destinations: Mapping[int, int]) -> None:
        """Copy whatever is not yet in its destination, and take those outputs out of the yield."""
        terminator, inputs = module.body.terminator, module.inputs
        overwritten = {inputs[place] for place in destinations.values()}
        arrived = set()
        for index, value in enumerate(module.outputs):
            root = self.placed[value].root
            if root in overwritten and view_root(value) is root:  # its old contents
                self._copy(terminator, index, self.placed[value].layout.order)
            elif index in destinations and root is inputs[destinations[index]]:
                arrived.add(index)
        for index in destinations.keys() - arrived:
            value, destination = terminator.operands[index], inputs[destinations[index]]
            layout = replace(self.placed[destination].layout, shape=value.shape)
            self._copy(terminator, index, layout.order)
            self.placed[terminator.operands[index]] = Placement(destination, layout)
        kept = [i for i in range(len(module.outputs)) if i not in destinations]
        Builder(module.body).create(yield_, [terminator.operands[i] for i in kept])
        terminator.erase()
        module.output_names = tuple(module.output_names[i] for i in kept)

    def hand_over(self, block: Block) -> None:
        """Make each yielded value the whole of a buffer that this block fills, and yields once.

        The receiver can then take over that buffer, with no copy.
        """
        terminator, given = block.terminator, set[Value]()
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
