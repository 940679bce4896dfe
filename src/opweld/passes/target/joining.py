"""Concat and pad without copies: a kernel writes its result into its part of theirs.

This runs once every value has a buffer and an order, and only moves buffers into others.
"""

from collections import Counter

from opweld.dsl.layout import Layout, merge_axes
from opweld.ir import Module, Operation, Value
from opweld.ir.sizes import estimate
from opweld.kernels.core.group import Group, has_code
from opweld.kernels.core.registry import Form, form_of, kernel_of
from opweld.opset import concat, name_size, pad
from opweld.passes.target.aliases import parts_of, source_of
from opweld.passes.target.buffers import Buffers, Placement, Placements

_SHORTEST_RUN = 64  # bytes in a row; kernels are slow on less, and would share cache lines
_MOST_PIECES = 8  # of a concat's own kernel; more are copied one by one, with shared kernels


def join_in_place(buffers: Buffers, module: Module) -> None:
    joiner = _Joiner(buffers, module)
    for op in reversed(list(module.walk())):  # so an outer concat is placed before those in it
        if op.definition in (concat, pad):
            joiner.join(op)


class _Joiner:
    def __init__(self, buffers: Buffers, module: Module) -> None:
        self.buffers, self.placed = buffers, buffers.placed
        written = (x for op in module.walk() if has_code(op) for x in op.results)
        self.writes = Counter(self.placed[x].root for x in written if x in self.placed)
        self.input_sizes = set(module.body.defines)
        for op in module.body:
            if op.definition is name_size and self.input_sizes.issuperset(op.symbols):
                self.input_sizes.update(op.defines)

    def join(self, op: Operation) -> None:
        root, layout = self.placed[op.result]
        parts = {i: Placement(root, part) for i, part in parts_of(op, layout).items()}
        # Nothing else may use the buffer, since it is now written earlier and read for longer.
        is_free = self.writes[root] == 1 and bool(root.producer or not root.uses)
        can_move = is_free and self._is_checked_early(op)
        moved = {i for i, part in parts.items() if can_move and self._move(op, i, part)}
        if op.definition is concat and (moved or len(parts) > _MOST_PIECES):
            for i, part in parts.items():
                if i not in moved:
                    self.placed[self.buffers.copy_operand(op, i, layout.order)] = part

    def _is_checked_early(self, op: Operation) -> bool:
        """Whether its sizes are known, and known to be valid, before any kernel runs."""
        return self.input_sizes.issuperset(op.symbols) and not (op.parent and op.symbols)

    def _move(self, op: Operation, index: int, part: Placement) -> bool:
        """Move the buffer of an operand to `part`, if all that use the buffer can follow it."""
        source, layout = source_of(op.operands[index], part.layout)
        writer, (root, old) = source.producer, self.placed[source]
        if not (writer and has_code(writer) and writer.block is op.block):
            return False
        if root is not source or self.writes[root] > 1:
            return False
        port = Group(writer).output_port
        if not _has_long_rows(source, layout, old) or (port and not port.takes(layout)):
            return False
        moved: Placements = {}
        if not self._follow(source, Placement(part.root, layout), moved):
            return False
        self.placed.update(moved)
        return True

    def _follow(self, value: Value, placement: Placement, moved: Placements) -> bool:
        """Add a value and its views to `moved`, unless one of their users would need a copy."""
        moved[value] = placement
        for user, index in value.uses:
            if form_of(user) is Form.VIEW:
                layout = kernel_of(user).emit(placement.layout, **user.attributes)
                follows = layout and self._is_checked_early(user)
                if not (
                    follows and self._follow(user.result, placement._replace(layout=layout), moved)
                ):
                    return False
            elif not has_code(user):
                return False
            elif user.definition is not concat:  # which takes any strides, and may be very wide
                port = Group(user).input_ports[index]
                if port and not port.takes(placement.layout):
                    return False
        return True


def _has_long_rows(value: Value, layout: Layout, old: Layout) -> bool:
    """Whether a kernel that wrote a dense layout can write this one about as fast."""
    runs = merge_axes(value.shape, old.order, [layout])
    if not runs or layout.strides[runs[-1].axis] != 1:
        return False
    return len(runs) == 1 or estimate(runs[-1].size) * value.dtype.bytes >= _SHORTEST_RUN
