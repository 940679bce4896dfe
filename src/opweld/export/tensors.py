"""Checking callers' DLTensors, and converting them to and from tensor records."""

from collections.abc import Sequence

from opweld.dsl.control import either, leave, loop, repeat_while, when
from opweld.dsl.memory import Ptr, stack
from opweld.dsl.record import Record, Word
from opweld.dsl.routine import BYTES, WORDS, routine
from opweld.dsl.values import Int, Val, Var, maximum, minimum, val, where
from opweld.dtypes import DType, boolean, f64, i32, i64, u8, u32
from opweld.errors import Status
from opweld.export.errors import NUMBER, fail, require, require_non_null
from opweld.runtime.native import system

MOST_AXES = 32
_MOST_BYTES = 2.0**60

# Where a DLTensor's fields are: first in 64-bit words, then in 32-bit words.
_DATA, _SHAPE, _STRIDES, _BYTE_OFFSET = 0, 3, 4, 5
_DEVICE_TYPE, _DEVICE_ID, _NDIM, _DTYPE = 2, 3, 4, 5
_CPU = 1
_KINDS = {"int": 0, "uint": 1, "float": 2, "complex": 5, "bool": 6}
_OWN_CODES = {DType.bf16: 4, DType.f8e4m3fn: 10, DType.f8e4m3fnuz: 11, DType.f8e5m2: 12}
_OWN_CODES |= {DType.f8e5m2fnuz: 13, DType.f8e8m0: 14}
# Each DLDataType as one number. Sub-byte types are left out: DLPack packs them, kernels do not.
DATA_TYPES = {
    dtype: _OWN_CODES.get(dtype, _KINDS[dtype.kind]) | dtype.bits << 8 | 1 << 16
    for dtype in DType
    if dtype.bits >= 8
}


class Tensor(Record):
    """These fields, then sizes and strides in bytes. A frame's inputs omit `item_bytes`."""

    address, code, rank, item_bytes = (Word() for _ in range(4))
    WORDS = 4 + 2 * MOST_AXES

    def __init__(self, words: Ptr) -> None:
        super().__init__(words)
        self.sizes = words + Tensor.size_in_words()
        self.strides = self.sizes + MOST_AXES

    @staticmethod
    def uninitialised(count: int = 1) -> "Tensor":
        return Tensor(stack(i64, max(count, 1) * Tensor.WORDS))

    def __getitem__(self, index: Int) -> "Tensor":
        return Tensor(self.words + val(index) * Tensor.WORDS)

    def declare(self, dtype: DType, rank: Int, address: Int = 0) -> None:
        self.filled(address=address, code=dtype.code, rank=rank, item_bytes=dtype.bytes)

    def copy_from(self, other: "Tensor") -> None:
        system.copy(self.words, other.words, Tensor.WORDS * 8)

    def viewed(self, sizes: Sequence[Int], strides: Sequence[Int]) -> "Tensor":
        (other := Tensor.uninitialised()).copy_from(self)
        other.rank = len(sizes)
        for i, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
            other.sizes[i], other.strides[i] = size, stride
        return other

    def permuted(self, order: Sequence[int]) -> "Tensor":
        return self.viewed([self.sizes[i] for i in order], [self.strides[i] for i in order])

    def make_dense(self) -> None:
        step = Var(self.item_bytes)
        with loop(self.rank) as back:
            self.strides[self.rank - 1 - back] = step
            step.set(step * self.sizes[self.rank - 1 - back])

    def byte_count(self) -> Val:
        count = Var(self.item_bytes)
        with loop(self.rank) as axis:
            count.set(count * self.sizes[axis])
        return count.get()

    def is_dense(self) -> Val:
        dense, same = Tensor.uninitialised(), Var(val(True, boolean))
        dense.copy_from(self)
        dense.make_dense()
        with loop(self.rank) as axis:
            same.set(same & ((self.sizes[axis] == 1) | (self.strides[axis] == dense.strides[axis])))
        return same | (self.byte_count() == 0)

    def span(self) -> tuple[Val, Val]:
        """The range of addresses that it may touch. Meaningless for an empty tensor."""
        low, high = Var(self.address), Var(self.address + self.item_bytes)
        with loop(self.rank) as axis:
            reach = (self.sizes[axis] - 1) * self.strides[axis]
            low.set(low + minimum(reach, 0))
            high.set(high + maximum(reach, 0))
        return low.get(), high.get()

    def may_overlap(self, other: "Tensor") -> Val:
        (low, high), (first, last) = self.span(), other.span()
        return (low < last) & (first < high) & (self.byte_count() > 0) & (other.byte_count() > 0)


@routine(WORDS, BYTES, WORDS, result=i32)
def read_tensor(given: Ptr, name: Ptr, record: Ptr) -> None:
    require_non_null(given, name)
    halves, tensor = given.of(i32), Tensor(record)
    device, rank = halves[_DEVICE_TYPE].to(i64), halves[_NDIM].to(i64)
    require(device == _CPU, f" is on a device of type {NUMBER}, not kDLCPU", device, prefix=name)
    message = f" has the rank {NUMBER}, not one from 0 to {MOST_AXES}"
    require((rank >= 0) & (rank <= MOST_AXES), message, rank, prefix=name)
    type, tensor.code = given.of(u32)[_DTYPE].to(i64), 0
    for dtype, number in DATA_TYPES.items():
        with when(type == number):
            tensor.declare(dtype, rank, given[_DATA] + given[_BYTE_OFFSET])
    message = f" has an unknown dtype: code {NUMBER}, {NUMBER} bits, {NUMBER} lanes"
    require(tensor.code != 0, message, type & 255, type >> 8 & 255, type >> 16, prefix=name)
    require((rank == 0) | (given[_SHAPE] != 0), " has no shape", prefix=name)
    estimated_bytes = Var(tensor.item_bytes.to(f64))
    with loop(rank) as axis:
        tensor.sizes[axis] = size = Ptr.at(given[_SHAPE], i64)[axis]
        require(size >= 0, f" has the size {NUMBER} on axis {NUMBER}", size, axis, prefix=name)
        estimated_bytes.set(estimated_bytes * maximum(size, 1).to(f64))
    require(estimated_bytes < _MOST_BYTES, " has too many elements", prefix=name)
    tensor.make_dense()
    with when(given[_STRIDES] != 0), loop(rank) as axis:
        tensor.strides[axis] = Ptr.at(given[_STRIDES], i64)[axis] * tensor.item_bytes
    with when(tensor.byte_count() > 0):
        with when(given[_DATA] == 0):
            fail(Status.MISSING_ARGUMENT, " has no data", prefix=name)
        is_complex = type & 255 == _KINDS["complex"]
        alignment = where(is_complex, tensor.item_bytes // 2, tensor.item_bytes)
        message = f" is not aligned to {NUMBER} bytes"
        require(tensor.address % alignment == 0, message, alignment, prefix=name)
    leave(0)


def write_record(record: Ptr, tensor: Tensor, rank: int) -> Ptr:
    """Write a frame's input, and return where the next goes. The program checks the rank."""
    system.copy(record, tensor.words, 8 * 3)
    system.copy(record + 3, tensor.sizes, 8 * rank)
    system.copy(record + (3 + rank), tensor.strides, 8 * rank)
    return record + (3 + 2 * rank)


def write_type(given: Ptr, tensor: Tensor) -> None:
    """Describe a DLTensor as contiguous, with this tensor's dtype and rank."""
    halves = given.of(i32)
    halves[_DEVICE_TYPE], halves[_DEVICE_ID], halves[_NDIM] = _CPU, 0, tensor.rank.to(i32)
    given[_STRIDES] = given[_BYTE_OFFSET] = 0
    for dtype, number in DATA_TYPES.items():
        with when(tensor.code == dtype.code):
            halves[_DTYPE] = number


def write_view(given: Ptr, tensor: Tensor, data: Val, sizes: Ptr) -> None:
    write_type(given, tensor)
    given[_DATA], given[_SHAPE] = data, sizes.address


@routine(WORDS, BYTES, WORDS, result=i32)
def write_shape(given: Ptr, name: Ptr, record: Ptr) -> None:
    require_non_null(given, name)
    tensor = Tensor(record)
    room = where(given[_SHAPE] == 0, 0, given.of(i32)[_NDIM].to(i64))
    message = f" has {NUMBER} axes, but its ndim and shape give room for {NUMBER}"
    require(room >= tensor.rank, message, tensor.rank, room, prefix=name)
    write_type(given, tensor)
    with loop(tensor.rank) as axis:
        Ptr.at(given[_SHAPE], i64)[axis] = tensor.sizes[axis]
    leave(0)


@routine(WORDS, BYTES)
def scatter(record: Ptr, source: Ptr) -> None:
    """Copy contiguous elements into a strided tensor, in blocks as large as its strides allow."""
    tensor = Tensor(record)
    outer, run = Var(tensor.rank), Var(tensor.item_bytes)

    def continues() -> Val:
        return either(outer > 0, lambda: tensor.strides[outer - 1] == run, lambda: outer > 0)

    with repeat_while(continues):
        outer.set(outer - 1)
        run.set(run * tensor.sizes[outer])
    with loop(0, tensor.byte_count(), maximum(run, 1)) as done:
        rest, address = Var(done // run), Var(tensor.address)
        with loop(outer) as back:
            axis = outer - 1 - back
            address.set(address + rest % tensor.sizes[axis] * tensor.strides[axis])
            rest.set(rest // tensor.sizes[axis])
        system.copy(Ptr.at(address, u8), source + done, run)
