"""Which buffer each value lies in, and who still needs what a buffer holds."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opweld.dsl.layout import Layout
from opweld.ir import Builder, Operation, Trait, Value
from opweld.kernels.core.registry import Form, form_of
from opweld.opset.views import copy

Order = tuple[int, ...]


class Placement(NamedTuple):
    """A value lies in the buffer of `root`: itself, or a value that it shares memory with."""

    root: Value
    layout: Layout

    def coincides(self, other: "Placement") -> bool:
        """Whether both put each element at the same address."""
        ours, theirs = self.layout, other.layout
        strides = zip(ours.shape, ours.strides, theirs.strides, strict=False)
        return (
            self.root is other.root
            and (ours.shape, ours.offset) == (theirs.shape, theirs.offset)
            and all(size == 1 or a == b for size, a, b in strides)
        )


Placements = dict[Value, Placement]


class Use(NamedTuple):
    op: Operation
    place: int  # among its operands

    @property
    def value(self) -> Value:
        return self.op.operands[self.place]


class Buffers:
    """The placements so far, as layout assignment walks forward through a module."""

    def __init__(self) -> None:
        self.placed: Placements = {}
        self.free_order: set[Value] = set()  # results that their kernel would write in any order
        self.longest: dict[Value, Value] = {}  # by root, what the last `append` to it gave
        self._versions: dict[Value, list[Value]] = {}  # by root, those that may still be read

    def own(self, value: Value, order: Sequence[int] | None = None) -> None:
        self.placed[value] = Placement(value, Layout.dense(value.shape, order))

    def overwrite(self, value: Value, placement: Placement) -> None:
        """Put a kernel's result in a buffer that has held something else."""
        root, op = placement.root, value.producer
        assert op is not None
        alive = (x for x in self._versions.get(root, [root]) if any(self._uses_from(op, x)))
        self._versions[root], self.placed[value] = [*alive, value], placement

    def copy(self, uses: Sequence[Use], before: Operation, order: Order) -> Value:
        """Have these uses of one value read a copy of it."""
        with Builder.at(before):
            copied = copy(uses[0].value, order=order)
        self.own(copied, order)
        for op, place in uses:
            op.set_operand(place, copied)
        return copied

    def copy_operand(self, op: Operation, index: int, order: Order) -> Value:
        return self.copy([Use(op, index)], op, order)

    def conform(self, op: Operation, index: int, order: Order) -> None:
        """Make an operand dense in this order."""
        value = op.operands[index]
        if self.placed[value].layout.is_dense(order):
            return
        if self.can_reorder(value):
            self._reorder(value, order)
        else:
            self.copy_operand(op, index, order)

    def can_reorder(self, value: Value) -> bool:
        return value in self.free_order and len(value.uses) == 1

    def _reorder(self, value: Value, order: Order) -> None:
        chain = [value]
        while (op := chain[-1].producer) and form_of(op) is Form.UPDATE:
            chain.append(op.operands[0])
        self.own(chain[-1], order)
        self.placed.update(dict.fromkeys(chain, self.placed[chain[-1]]))

    def pending_uses(self, root: Value, op: Operation) -> list[Use]:
        """The uses, by `op` and after it, of what the buffer has held up to `op`."""
        return [use for x in self._versions.get(root, [root]) for use in self._uses_from(op, x)]

    def _uses_from(self, op: Operation, value: Value) -> Iterator[Use]:
        for user, place in value.uses:
            if user.position >= op.position:
                yield Use(user, place)
            elif user.definition.has(Trait.VIEW):
                yield from self._uses_from(op, user.result)
