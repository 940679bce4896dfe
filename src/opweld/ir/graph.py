"""The structure of the IR: values, operations, blocks, regions and modules."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

from opweld.dtypes import DType
from opweld.ir.context import DEFINITIONS
from opweld.ir.requirements import Requirement
from opweld.ir.sizes import Shape, Symbol, symbols_in
from opweld.ir.types import Location, TensorType

if TYPE_CHECKING:
    from opweld.ir.definition import Definition


def _operator(name: str, *, swapped: bool = False) -> Callable[[Value, Operand], Value]:
    return lambda a, b: DEFINITIONS[name](b, a) if swapped else DEFINITIONS[name](a, b)


class Value:
    """An immutable, ranked tensor, defined once: by an operation, or as a block's argument."""

    def __init__(self, type: TensorType, owner: Operation | Block, name: str = "") -> None:
        self.type, self.owner, self.name = type, owner, name
        self.uses: dict[tuple[Operation, int], None] = {}  # an ordered set

    def __repr__(self) -> str:
        return f"%{self.name}: {self.type}"

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def producer(self) -> Operation | None:
        return self.owner if isinstance(self.owner, Operation) else None

    @property
    def block(self) -> Block | None:
        return self.owner.block if isinstance(self.owner, Operation) else self.owner

    @property
    def users(self) -> Iterator[Operation]:
        return (op for op, _ in self.uses)

    def replace_with(self, other: Value) -> None:
        other.name = other.name or self.name
        for op, index in list(self.uses):
            op.set_operand(index, other)

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __matmul__ = _operator("matmul")

    def __neg__(self) -> Value:
        return DEFINITIONS["neg"](self)


Operand: TypeAlias = Value | float


class Operation:
    """One application of a definition. `defines` are the size symbols that it gives values to."""

    def __init__(
        self,
        definition: Definition[...],
        operands: Sequence[Value],
        attributes: dict[str, Any],
        location: Location,
    ) -> None:
        self.definition, self.attributes, self.location = definition, attributes, location
        self.operands = list(operands)
        self.results: tuple[Value, ...] = ()
        self.regions: tuple[Region, ...] = ()
        self.defines: tuple[Symbol, ...] = ()
        self.requirements: tuple[Requirement, ...] = ()
        self.block: Block | None = None
        self.previous: Operation | None = None
        self.next: Operation | None = None
        for index, operand in enumerate(operands):
            operand.uses[self, index] = None

    def __repr__(self) -> str:
        return f"<{self.name} {self.operands}>"

    @property
    def name(self) -> str:
        return self.definition.name

    @property
    def result(self) -> Value:
        (result,) = self.results
        return result

    @property
    def blocks(self) -> list[Block]:
        return [block for region in self.regions for block in region.blocks]

    @property
    def parent(self) -> Operation | None:
        return self.block.parent if self.block else None

    @property
    def symbols(self) -> tuple[Symbol, ...]:
        """The symbols that its attributes and types mention."""
        shapes = [value.shape for value in (*self.operands, *self.results)]
        return symbols_in([*self.attributes.values(), *shapes])

    def set_operand(self, index: int, value: Value) -> None:
        del self.operands[index].uses[self, index]
        self.operands[index] = value
        value.uses[self, index] = None

    def clone(self, values: dict[Value, Value]) -> Operation:
        """A copy, without regions, whose operands `values` gives. Its results are added to them."""
        operands = [values[operand] for operand in self.operands]
        twin = Operation(self.definition, operands, dict(self.attributes), self.location)
        twin.results = tuple(Value(result.type, twin, result.name) for result in self.results)
        twin.requirements = self.requirements
        values.update(zip(self.results, twin.results, strict=True))
        return twin

    def detach(self) -> None:
        """Take the operation out of its block, keeping its operands."""
        if self.block:
            self.block.link(self.previous, self.next)
        self.block = self.previous = self.next = None

    def erase(self) -> None:
        self.detach()
        for block in self.blocks:
            block.erase()
        for index, operand in enumerate(self.operands):
            del operand.uses[self, index]
        self.operands = []


class Block:
    """Operations in order, ending in a `yield`. They may use the values of enclosing blocks."""

    def __init__(self, types: Iterable[TensorType] = (), defines: Iterable[Symbol] = ()) -> None:
        self.arguments = tuple(Value(type, self) for type in types)
        self.defines = tuple(defines)
        self.parent: Operation | None = None
        self.first: Operation | None = None
        self.last: Operation | None = None

    def __iter__(self) -> Iterator[Operation]:
        """The operations present now, less any that leave the block in the meantime."""
        ops, op = [], self.first
        while op:
            ops.append(op)
            op = op.next
        return (op for op in ops if op.block is self)

    def walk(self) -> Iterator[Operation]:
        """Every operation at any depth, each before those in its regions."""
        for op in self:
            yield op
            for block in op.blocks:
                yield from block.walk()

    @property
    def terminator(self) -> Operation:
        assert self.last is not None
        return self.last

    @property
    def yielded(self) -> list[Value]:
        return self.terminator.operands

    def insert(self, op: Operation, before: Operation | None = None) -> None:
        op.detach()
        op.block = self
        self.link(before.previous if before else self.last, op)
        self.link(op, before)

    def link(self, earlier: Operation | None, later: Operation | None) -> None:
        if earlier:
            earlier.next = later
        else:
            self.first = later
        if later:
            later.previous = earlier
        else:
            self.last = earlier

    def erase(self) -> None:
        for op in self:
            op.erase()


@dataclass
class Region:
    blocks: list[Block] = field(default_factory=list)


@dataclass
class Module:
    """A whole program. The body's arguments are its inputs, and define its first symbols."""

    body: Block
    output_names: tuple[str, ...]

    @property
    def inputs(self) -> tuple[Value, ...]:
        return self.body.arguments

    @property
    def outputs(self) -> list[Value]:
        return self.body.yielded
