"""Sequences and optionals, as tensors. `runtime.interop.containers` has a sequence's layout."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple, TypeAlias

from opweld import opset
from opweld.dtypes import DType, boolean, i64
from opweld.errors import Unsupported
from opweld.formats.common.specialiser import decided
from opweld.ir import Invalid, Malformed, Shape, Size, Value, check
from opweld.ir.sizes import least, product
from opweld.opset.indexing import filled, positions
from opweld.opset.shaping import from_start
from opweld.opset.views import chunks, flattened, pick, provided
from opweld.runtime.interop.containers import MOST_AXES, RANK, ROW, SIZES, START

_OUTSIDE = "the position is outside the sequence"
_FEW = 4  # items, among which a position is tested in turn
_WITHOUT_BRACES = str.maketrans("{}", "()")


class NoItems(Invalid):
    """An item is read from a sequence that is sure to be empty, at least on a loop's first trip."""

    def __init__(self) -> None:
        super().__init__("the sequence is empty")


def _table_of(items: Iterable[tuple[Size, Shape]]) -> Value:
    """The table for items with these starts and shapes."""
    rows = []
    for start, shape in items:
        if len(shape) > MOST_AXES:
            raise Unsupported(f"a sequence's items can have at most {MOST_AXES} axes")
        rows += [start, len(shape), *shape, *(1,) * (MOST_AXES - len(shape))]
    return opset.reshape(opset.tensor_of(rows), shape=(len(rows) // ROW, ROW))


def _table_of_stack(count: Size, shape: Shape) -> Value:
    steps = opset.tensor_of([product(shape) if column == START else 0 for column in range(ROW)])
    return _table_of([(0, shape)]) + positions((count, 1), 0) * steps


@dataclass(frozen=True)
class Packed:
    """A sequence whose length only the run knows. `ranks` are all that its items may have."""

    elements: Value
    table: Value
    ranks: frozenset[int]

    @property
    def dtype(self) -> DType:
        return self.elements.dtype

    @property
    def count(self) -> Size:
        return self.table.shape[0]

    @staticmethod
    def unstacked(stack: Value, shape: Shape) -> Packed:
        """The slices along the first axis, each as an item of this shape."""
        table = _table_of_stack(stack.shape[0], shape)
        return Packed(flattened(stack), table, frozenset([len(shape)]))

    def is_stack(self, shape: Shape) -> Value:
        """Whether the items all have this shape, and lie one after another from the start."""
        wanted = _table_of_stack(self.count, shape)
        differs = opset.as_dtype(opset.logical_not(opset.equal(self.table, wanted)), i64)
        return opset.equal(opset.reshape(opset.reduce_sum(differs, axes=(0, 1)), shape=()), 0)

    def packed(self) -> Packed:
        return self

    def _cut(self, position: Size, taken: int) -> list[Value]:
        """The rows before a position, the `taken` rows at it, and the rest."""
        at = from_start(position, self.count)
        after = self.count - at - taken
        table = provided(self.table, margin=least(at, after), otherwise=_OUTSIDE)
        return chunks(table, 0, [at, taken, after])

    def at(self, position: Size, rank: int | None = None) -> Value:
        """Where items differ in rank, a `rank` that this one must have saves asking for it."""
        if not self.ranks:
            raise NoItems
        row = flattened(self._cut(position, 1)[1])
        if len(self.ranks) == 1:
            (rank,) = self.ranks
        elif rank is None:
            rank = int(decided(pick(row, 0, RANK), "the rank of a sequence's item"))
        else:
            row = _provided(row, opset.equal(pick(row, 0, RANK), rank), "the items differ in rank")
        start, *shape = (
            opset.size_of(pick(row, 0, column), signed=False)
            for column in (START, *range(SIZES, SIZES + rank))
        )
        flat = opset.narrow(self.elements, axis=0, start=start, count=product(shape))
        return opset.reshape(flat, shape=tuple(shape))

    def inserted(self, item: Value, position: Size | None = None) -> Packed:
        row = _table_of([(self.elements.shape[0], item.shape)])
        if position is None:
            table = opset.concat(self.table, row, axis=0)
        else:
            before, _, after = self._cut(position, 0)
            table = opset.concat(before, row, after, axis=0)
        elements = opset.concat(self.elements, flattened(item), axis=0)
        return Packed(elements, table, self.ranks | {item.rank})

    def erased(self, position: Size) -> Packed:
        before, _, after = self._cut(position, 1)
        return replace(self, table=opset.concat(before, after, axis=0))


@dataclass(frozen=True)
class Listed:
    """A sequence whose items translation knows, so that it costs nothing."""

    items: tuple[Value, ...]
    dtype: DType

    def __post_init__(self) -> None:
        for item in self.items:
            check(item.dtype is self.dtype, f"dtypes differ, {self.dtype} and {item.dtype}")

    @property
    def count(self) -> int:
        return len(self.items)

    def packed(self) -> Packed:
        if not self.items:
            return Packed(filled((0,), 0, self.dtype), filled((0, ROW), 0, i64), frozenset())
        shapes = [item.shape for item in self.items]
        table = _table_of(zip(accumulate(map(product, shapes), initial=0), shapes, strict=False))
        elements = opset.concat(*map(flattened, self.items), axis=0)
        return Packed(elements, table, frozenset(map(len, shapes)))

    def _place(self, position: int, taken: int) -> int:
        check(-self.count <= position <= self.count - taken, _OUTSIDE)
        return position + self.count * (position < 0)

    def at(self, position: Size) -> Value:
        if not self.items:
            raise NoItems
        if isinstance(position, int):
            return self.items[self._place(position, 1)]
        if self.count > _FEW or len({item.rank for item in self.items}) > 1:
            return self.packed().at(position)
        at = from_start(position, self.count)
        margin = least(at, self.count - 1 - at)
        return provided(_chosen(self.items, at), margin=margin, otherwise=_OUTSIDE)

    def inserted(self, item: Value, position: Size | None = None) -> Sequence:
        if not isinstance(position, int | None):
            return self.packed().inserted(item, position)
        at = self.count if position is None else self._place(position, 0)
        return replace(self, items=(*self.items[:at], item, *self.items[at:]))

    def erased(self, position: Size) -> Sequence:
        if not isinstance(position, int):
            return self.packed().erased(position)
        at = self._place(position, 1)
        return replace(self, items=(*self.items[:at], *self.items[at + 1 :]))


def _chosen(items: tuple[Value, ...], position: Size) -> Value:
    """By branches, so that only that item is copied."""
    if len(items) == 1:
        return items[0]
    (item,) = opset.branch(
        opset.equal(opset.tensor_of(position), 0),
        lambda: [items[0]],
        lambda: [_chosen(items[1:], position - 1)],
    )
    return item


Sequence: TypeAlias = Packed | Listed


@dataclass(frozen=True)
class Optional:
    """Where it is not `present`, its `content` only stands in for the type."""

    present: Value
    content: Value | Sequence

    @property
    def dtype(self) -> DType:
        return self.content.dtype

    @staticmethod
    def of(item: Item) -> Optional:
        return item if isinstance(item, Optional) else Optional(opset.literal(True, boolean), item)

    def taken(self) -> Value | Sequence:
        content = checked(self.content, self.present, "the optional is empty")
        assert not isinstance(content, Optional)
        return content


Item: TypeAlias = Value | Sequence | Optional


def pieces(item: Item) -> list[Value]:
    """The tensors that take it through a branch, a loop, or the edge of the program."""
    if isinstance(item, Optional):
        return [*pieces(item.content), item.present]
    if isinstance(item, Value):
        return [item]
    packed = item.packed()
    return [packed.elements, packed.table]


def checked(item: Item, holds: Value, otherwise: str) -> Item:
    """The same item, but the run fails with this message unless the condition `holds`."""
    if opset.known_scalar(holds):
        return item
    return Kind.of(item).assembled(_provided(x, holds, otherwise) for x in pieces(item))


def _provided(x: Value, holds: Value, otherwise: str) -> Value:
    margin = opset.size_of(opset.as_dtype(holds, i64)) - 1
    return provided(x, margin=margin, otherwise=otherwise.translate(_WITHOUT_BRACES))


class Kind(NamedTuple):
    """What it takes to put an item's pieces together again. Only a sequence has `ranks`."""

    is_optional: bool
    ranks: frozenset[int] | None

    @staticmethod
    def of(item: Item) -> Kind:
        if isinstance(item, Optional):
            return Kind(True, Kind.of(item.content).ranks)
        if isinstance(item, Listed):
            return Kind(False, frozenset(each.rank for each in item.items))
        return Kind(False, item.ranks if isinstance(item, Packed) else None)

    def joined(self, other: Kind) -> Kind:
        """The kind that holds both."""
        is_optional = self.is_optional or other.is_optional
        if self.ranks is None or other.ranks is None:
            if self.ranks is not other.ranks:
                raise Malformed("a value is a sequence on only some paths")
            return Kind(is_optional, None)
        return Kind(is_optional, self.ranks | other.ranks)

    def pieces(self, item: Item) -> list[Value]:
        return pieces(Optional.of(item) if self.is_optional else item)

    def content(self, tensors: Iterator[Value]) -> Value | Sequence:
        first = next(tensors)
        return first if self.ranks is None else Packed(first, next(tensors), self.ranks)

    def assembled(self, tensors: Iterator[Value]) -> Item:
        content = self.content(tensors)
        return Optional(next(tensors), content) if self.is_optional else content
