"""The structure of the IR: values, operations, blocks, regions and modules."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

from opweld.dtypes import DType
from opweld.ir.context import BUILT_IN
from opweld.ir.printer import format_with_weights
from opweld.ir.requirements import Requirement
from opweld.ir.sizes import Shape, Symbol, symbols_in
from opweld.ir.types import Location, TensorType
from opweld.ir.verifier import verify_module, verify_operation

if TYPE_CHECKING:
    from opweld.ir.definition import Definition


def _operator(name: str, *, swapped: bool = False) -> Callable[[Value, Operand], Value]:
    return lambda a, b: BUILT_IN[name](b, a) if swapped else BUILT_IN[name](a, b)


class Value:
    """An immutable, ranked tensor, defined once: by an operation, or as a block's argument."""

    def __init__(self, type: TensorType, owner: Operation | Block, name: str = "") -> None:
        self.type, self.owner, self.name = type, owner, name
        self.producer = owner if isinstance(owner, Operation) else None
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
        return BUILT_IN["neg"](self)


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
        self.made_by: object = None  # the rule, if one built it
        self.kernel: object = None  # where layout assignment chose among several
        self.block: Block | None = None
        self.number = 0.0  # increases along the block, while that is in order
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
        return [block for region in self.regions for block in region.blocks] if self.regions else []

    @property
    def parent(self) -> Operation | None:
        return self.block.parent if self.block else None

    @property
    def symbols(self) -> tuple[Symbol, ...]:
        """The symbols that its attributes and types mention."""
        shapes = [value.shape for value in (*self.operands, *self.results)]
        return symbols_in([*self.attributes.values(), *shapes])

    def replace_with(self, values: Sequence[Value]) -> None:
        """Erase the operation, and give the uses of its results to these values."""
        for result, value in zip(self.results, values, strict=True):
            result.replace_with(value)
        self.erase()

    def set_operand(self, index: int, value: Value) -> None:
        del self.operands[index].uses[self, index]
        self.operands[index] = value
        value.uses[self, index] = None

    @property
    def position(self) -> tuple[float, ...]:
        """Sorts operations as they are printed: in order, each before those in its regions."""
        assert self.block is not None
        self.block.renumber()
        if not self.parent:
            return (self.number,)
        return (*self.parent.position, self.parent.blocks.index(self.block), self.number)

    def verify(self) -> None:
        """Check its signature, regions and uses, and those of all in it. Raises `Invalid`."""
        verify_operation(self)

    def clone(self, values: dict[Value, Value]) -> Operation:
        """A deep copy, with operands mapped through `values`. Its results are added to that map."""
        operands = [values.get(operand, operand) for operand in self.operands]
        cloned = Operation(self.definition, operands, dict(self.attributes), self.location)
        cloned.results = tuple(Value(result.type, cloned, result.name) for result in self.results)
        cloned.requirements = self.requirements
        cloned.defines = self.defines
        cloned.made_by = self.made_by
        cloned.adopt(Region([block.clone(values) for block in r.blocks]) for r in self.regions)
        values.update(zip(self.results, cloned.results, strict=True))
        return cloned

    def adopt(self, regions: Iterable[Region]) -> None:
        self.regions = tuple(regions)
        for region in self.regions:
            region.owner = self
            for block in region.blocks:
                block.parent = self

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
        self._in_order = True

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
        low = op.previous.number if op.previous else -1.0
        high = before.number if before else low + 2
        op.number = (low + high) / 2
        self._in_order &= low < op.number < high

    def renumber(self) -> None:
        if not self._in_order:
            for number, op in enumerate(self):
                op.number = number
            self._in_order = True

    def clone(self, values: dict[Value, Value]) -> Block:
        cloned = Block((argument.type for argument in self.arguments), self.defines)
        for argument, copy in zip(self.arguments, cloned.arguments, strict=True):
            values[argument], copy.name = copy, argument.name
        for op in self:
            cloned.insert(op.clone(values))
        return cloned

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


@dataclass(eq=False)
class Region:
    """The blocks of one of an operation's regions. It may start empty, and be filled later."""

    blocks: list[Block] = field(default_factory=list)
    owner: Operation | None = None

    def append(self, block: Block) -> None:
        block.parent = self.owner
        self.blocks.append(block)


@dataclass(eq=False, repr=False)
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

    def __str__(self) -> str:
        return format_with_weights(self)[0]

    def walk(self) -> Iterator[Operation]:
        return self.body.walk()

    def clone(self) -> Module:
        return Module(self.body.clone({}), self.output_names)

    def verify(self) -> None:
        """Raise `Invalid` for the first operation that breaks a rule."""
        verify_module(self)
