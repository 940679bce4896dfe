"""Matrices of 2-, 4- or 8-bit codes, in blocks that each have a scale.

Such a matrix is a few *planes*, each with a row for every column of the matrix. The first holds the
codes, several to a byte and lowest first. The others hold a number for each block. So joining or
picking columns joins or picks the rows of every plane, whatever the encoding.
"""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Literal, NamedTuple, Self, TypeVar

import numpy as np

from opweld.dtypes import FLOATS, Array, DType, f32, i32, i64, u8
from opweld.ir import Size, Value, check, composite
from opweld.ir.sizes import ceil_div
from opweld.opset.bitwise import bit_or, shift_left
from opweld.opset.elementwise import as_dtype
from opweld.opset.indexing import gather, padded
from opweld.opset.quantised import unpacked
from opweld.opset.sources import iota, literal
from opweld.opset.views import narrow, reshape, swap_last, with_size

T = TypeVar("T")
Role = Literal["scale", "zero point"]


class Plane(NamedTuple):
    """A number for each block: a float, or an unsigned integer of `bits` bits, packed as codes."""

    role: Role
    bits: int = 0

    def length(self, blocks: int) -> int:
        return -(-blocks * self.bits // 8) if self.bits else blocks


class Encoding(NamedTuple):
    """A weight is its code less the zero point, times the scale.

    With no plane for it, the zero point is the middle code. With `levels`, a code picks one.
    """

    bits: int
    planes: tuple[Plane, ...]  # after the codes
    levels: tuple[float, ...] = ()

    @property
    def middle(self) -> int:
        return 1 << self.bits - 1

    @property
    def per_word(self) -> int:
        return i32.bits // self.bits

    def has(self, role: Role) -> bool:
        return any(plane.role == role for plane in self.planes)

    def parameter(self, role: Role, numbers: Sequence[T]) -> T | None:
        """The product of the planes that have this role, given each plane's numbers."""
        factors = [x for x, plane in zip(numbers, self.planes, strict=True) if plane.role == role]
        return reduce(operator.mul, factors) if factors else None


# What each code of bitsandbytes stands for, in its FP4 and in its NF4.
_FP4 = tuple(sign * n / 12 for sign in (1, -1) for n in (0, 1 / 16, 8, 12, 4, 6, 2, 3))
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_SCALE = Plane("scale")

ENCODINGS = {
    **{f"int{n}": Encoding(n, (_SCALE,)) for n in (2, 4, 8)},
    **{f"uint{n}": Encoding(n, (_SCALE, Plane("zero point", n))) for n in (2, 4, 8)},
    **{f"uint{n}_float_zero": Encoding(n, (_SCALE, Plane("zero point"))) for n in (2, 4, 8)},
    "fp4": Encoding(4, (_SCALE,), _FP4),
    "nf4": Encoding(4, (_SCALE,), _NF4),
}


def encoding_named(name: str) -> Encoding:
    check(name in ENCODINGS, f"there is no encoding {name!r}")
    return ENCODINGS[name]


def in_bytes(codes: Value, bits: int) -> Value:
    """Undoes `unpacked`: u8s below `2**bits`, packed along the last axis."""
    each, count = 8 // bits, ceil_div(codes.shape[-1] * bits, 8)
    whole = padded(codes, -1, 0, count * each - codes.shape[-1])
    parts = (narrow(whole, axis=-1, start=i, count=count, step=each) for i in range(each))
    return reduce(bit_or, (shift_left(x, bits * i) if i else x for i, x in enumerate(parts)))


def from_bytes(x: Value, bits: int, count: Size) -> Value:
    """The first `count` codes along the last axis."""
    return narrow(unpacked(x, bits) if bits < 8 else x, axis=-1, start=0, count=count)


@composite
def repeat_blocks(x: Value, *, axis: int, block: int, count: Size) -> Value:
    """A number for each block along an axis, as one for each of `count` elements."""
    check(block > 0, f"no block has size {block}")
    blocks = ceil_div(count, block)
    is_known = isinstance(blocks, int) and isinstance(x.shape[axis], int)
    problem = f"{count} elements make {blocks} blocks of {block}, not {x.shape[axis]}"
    check(not is_known or blocks == x.shape[axis], problem)
    x = reshape(x, shape=with_size(x.shape, axis, blocks))
    return gather(x, iota(count=count) / block, axis=axis)


def block_numbers(plane: Plane, x: Value, blocks: int) -> Value:
    """A plane's numbers, in float32."""
    check(x.dtype is u8 if plane.bits else x.dtype in FLOATS, f"a {plane.role} cannot be {x.dtype}")
    length = plane.length(blocks)
    check(x.shape[1] == length, f"needs {length} columns of {plane.role}s, not {x.shape[1]}")
    return as_dtype(from_bytes(x, plane.bits, blocks) if plane.bits else x, f32)


def decoded(codes: Value, encoding: Encoding, numbers: Sequence[Value]) -> Value:
    """The weights for unpacked codes, where `numbers` has each plane's number for each code."""
    scale, zero_point = (encoding.parameter(role, numbers) for role in ("scale", "zero point"))
    assert scale is not None
    if encoding.levels:
        return gather(literal(encoding.levels, f32), as_dtype(codes, i32), axis=0) * scale
    return (as_dtype(codes, f32) - (zero_point or encoding.middle)) * scale


@composite
def decode_blocks(
    codes: Value,
    *planes: Value,
    encoding: str,
    block: int,
    depth: int,
    dtype: DType,
    int8_activations: bool = False,
) -> Value:
    """The [depth, columns] matrix that the planes hold. Its blocks lie along the depth.

    `int8_activations` permits a product with it to round each block of its left operand to bytes.
    """
    row = encoding_named(encoding)
    check(len(planes) == len(row.planes), f"{encoding} has {len(row.planes)} planes beside codes")
    check(codes.dtype is u8 and dtype in FLOATS, "decodes bytes to floats")
    check(min(block, depth) > 0, "the block size and the depth must be positive")
    is_static = all(x.rank == 2 and all(type(n) is int for n in x.shape) for x in (codes, *planes))
    check(is_static, "each plane must be a matrix of known sizes")
    check(all(x.shape[0] == codes.shape[0] for x in planes), "the planes differ in their rows")
    numbers = [
        repeat_blocks(block_numbers(*each, -(-depth // block)), axis=1, block=block, count=depth)
        for each in zip(row.planes, planes, strict=True)
    ]
    return swap_last(as_dtype(decoded(from_bytes(codes, row.bits, depth), row, numbers), dtype))


class BlockMatrix(NamedTuple):
    """The operands and attributes of a `decode_blocks`."""

    planes: tuple[Value, ...]  # with the codes first
    encoding: str
    block: int
    depth: int
    dtype: DType
    int8_activations: bool = False

    @classmethod
    def of(cls, w: Value) -> Self | None:
        op = w.producer
        is_decoded = op is not None and op.definition is decode_blocks
        return cls(tuple(op.operands), **op.attributes) if op and is_decoded else None

    def decoded(self) -> Value:
        planes, *attributes = self._asdict().items()
        return decode_blocks(*planes[1], **dict(attributes))

    @property
    def kind(self) -> tuple[object, ...]:
        """What matrices must have in common to be joined side by side."""
        return (*self[1:], *((x.dtype, x.shape[1]) for x in self.planes))

    def regrouped(self, a: Value, groups: Array) -> tuple[Value, Self]:
        """An equal product whose blocks are whole words, where `groups` has each row's block.

        The depth of both operands is sorted by block, and the gaps multiply zeros.
        """
        row, (codes, *others) = ENCODINGS[self.encoding], self.planes
        counts = np.bincount(groups, minlength=-(-self.depth // self.block))
        block = -(-int(counts.max()) // row.per_word) * row.per_word
        order = np.full((len(counts), block), self.depth)
        order[np.arange(block) < counts[:, None]] = np.argsort(groups, kind="stable")

        def in_order(x: Value) -> Value:
            with_zero = padded(x, -1, 0, int(order.size > self.depth))
            return gather(with_zero, literal(order.ravel(), i64), axis=-1)

        codes = in_bytes(in_order(from_bytes(codes, row.bits, self.depth)), row.bits)
        changed = self._replace(planes=(codes, *others), block=block, depth=order.size)
        return in_order(a), changed._replace(int8_activations=False)
