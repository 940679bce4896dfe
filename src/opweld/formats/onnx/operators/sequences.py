"""Sequences and optionals."""

from opweld import opset
from opweld.dtypes import boolean, i64
from opweld.formats.common.size_operands import size_in, sizes_in
from opweld.formats.onnx.containers import (
    Item,
    Kind,
    Listed,
    NoItems,
    Optional,
    Packed,
    Sequence,
    pieces,
)
from opweld.formats.onnx.interface import absent, declared
from opweld.formats.onnx.messages import pb
from opweld.formats.onnx.table import translates
from opweld.formats.onnx.tensors import dtype_of
from opweld.ir import Invalid, Value, count_axis
from opweld.ir.sizes import ceil_div, product
from opweld.limits import MOST_UNROLLED
from opweld.opset.indexing import stack
from opweld.opset.loops import scan
from opweld.opset.ordering import cumulative
from opweld.opset.views import moved_axis, split_into


def _sequence(item: Item) -> Sequence:
    if not isinstance(item, Sequence):
        raise Invalid("its first input must be a sequence")
    return item


def _tensor(item: Item) -> Value:
    if not isinstance(item, Value):
        raise Invalid("an input is a sequence or an optional, and must be a tensor")
    return item


@translates("Identity", containers=True)
def identity(x: Item) -> Item:
    return x


@translates("SequenceEmpty")
def empty(*, dtype: int = pb.TensorProto.FLOAT) -> Sequence:
    return Listed((), dtype_of(dtype))


@translates("SequenceConstruct")
def construct(first: Value, *others: Value) -> Sequence:
    return Listed((first, *others), first.dtype)


@translates("SequenceLength", containers=True)
def length(items: Item) -> Value:
    return opset.tensor_of(_sequence(items).count)


@translates("SequenceAt", containers=True)
def at(items: Item, position: Item) -> Value:
    return _sequence(items).at(size_in(_tensor(position)))


@translates("SequenceInsert", containers=True)
def insert(items: Item, item: Item, position: Item | None = None) -> Sequence:
    return _sequence(items).inserted(
        _tensor(item), size_in(_tensor(position)) if position else None
    )


@translates("SequenceErase", containers=True)
def erase(items: Item, position: Item | None = None) -> Sequence:
    return _sequence(items).erased(size_in(_tensor(position)) if position else -1)


@translates("SplitToSequence")
def split_up(x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1) -> Sequence:
    axis = count_axis(axis, x.rank)
    size, drops = x.shape[axis], split is None and not keepdims
    if split and split.rank:
        lengths = opset.as_dtype(split, i64)
    else:
        each = size_in(split) if split else 1
        starts = opset.iota(count=ceil_div(size, each)) * opset.tensor_of(each)
        lengths = opset.minimum(opset.tensor_of(size) - starts, opset.tensor_of(each))

    def finished(piece: Value) -> Value:
        return opset.squeeze(piece, [axis]) if drops else piece

    if isinstance(lengths.shape[0], int) and lengths.shape[0] <= MOST_UNROLLED:
        return Listed(tuple(map(finished, split_into(x, axis, sizes_in(lengths)))), x.dtype)
    if split is None:
        shape = (*x.shape[:axis], *[1] * (not drops), *x.shape[axis + 1 :])
        return Packed.unstacked(moved_axis(x, axis, 0), shape)
    kind, ends = (
        Kind(False, frozenset([x.rank])),
        cumulative(lengths, axis=0, combine="add"),
    )

    def add(trip: Value, *carried: Value) -> tuple[list[Value], list[Value]]:
        count, end = (size_in(opset.gather(y, trip, axis=0)) for y in (lengths, ends))
        piece = opset.narrow(x, axis=axis, start=end - count, count=count)
        return pieces(_sequence(kind.assembled(iter(carried))).inserted(piece)), []

    final, _ = scan(lengths.shape[0], pieces(Listed((), x.dtype)), add)
    return _sequence(kind.assembled(iter(final)))


def _joined(items: Packed, axis: int, new_axis: int) -> Value:
    def ready(x: Value) -> Value:
        return opset.unsqueeze(x, [0]) if new_axis else moved_axis(x, axis, 0)

    def add(trip: Value, total: Value) -> tuple[list[Value], list[Value]]:
        return [opset.concat(total, ready(items.at(size_in(trip + 1), first.rank)), axis=0)], []

    def one_by_one() -> list[Value]:
        return list(scan(items.count - 1, [ready(first)], add)[0])

    def at_once() -> list[Value]:
        shape = (items.count, *first.shape)
        flat = opset.narrow(items.elements, axis=0, start=0, count=product(shape))
        stacked = opset.reshape(flat, shape=shape)
        if new_axis:
            return [stacked]
        rows = moved_axis(stacked, count_axis(axis, first.rank) + 1, 1)
        return [opset.reshape(rows, shape=(product(rows.shape[:2]), *rows.shape[2:]))]

    first = items.at(0)
    (total,) = opset.branch(items.is_stack(first.shape), at_once, one_by_one)
    return moved_axis(total, 0, axis)


@translates("ConcatFromSequence", containers=True)
def join(items: Item, *, axis: int, new_axis: int = 0) -> Value:
    sequence = _sequence(items)
    if isinstance(sequence, Packed):
        return _joined(sequence, axis, new_axis)
    if not sequence.items:
        raise NoItems
    return stack(sequence.items, axis) if new_axis else opset.concat(*sequence.items, axis=axis)


@translates("Optional", containers=True)
def optional(item: Item | None = None, *, type: pb.TypeProto | None = None) -> Optional:
    if item:
        return Optional.of(item)
    if type is None:
        raise Invalid("needs an input or a type")
    return absent(declared("type", type))


@translates("OptionalHasElement", containers=True)
def has_element(item: Item | None = None) -> Value:
    return Optional.of(item).present if item else opset.literal(False, boolean)


@translates("OptionalGetElement", containers=True)
def get_element(item: Item) -> Item:
    return Optional.of(item).taken()
