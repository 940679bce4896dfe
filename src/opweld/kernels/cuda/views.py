"""How the Triton kernels address memory. Every index is 64 bits wide before it meets a stride."""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class View(NamedTuple):
    """A tensor as a kernel takes it. A complex one is interleaved real and imaginary parts."""

    pointer: Any
    strides: tuple[int, ...]
    negated: Any  # PyTorch's lazy negation and conjugation bits
    conjugated: Any


@triton.jit
def offset(index, sizes, strides):
    """The offset of a flat index into the leading axes, which have these sizes."""
    total = 0
    for axis in tl.static_range(len(sizes) - 1, 0, -1):
        total += index % sizes[axis] * strides[axis]
        index = index // sizes[axis]
    return total + index * strides[0]


@triton.jit
def own_tile(rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """This program's tile in a batch of matrices: which matrix, which rows, which columns."""
    program = tl.program_id(0).to(tl.int64)
    down, across = (rows + ROWS - 1) // ROWS, (columns + COLUMNS - 1) // COLUMNS
    i = program // across % down * ROWS + tl.arange(0, ROWS)
    j = program % across * COLUMNS + tl.arange(0, COLUMNS)
    return program // across // down, i, j


@triton.jit
def rows_of(view, which, batch, i):
    """The offsets of rows in one matrix of a batch."""
    return offset(which, batch, view.strides) + i * view.strides[-2]


@triton.jit
def load(view, offsets, mask):
    """Load in the compute type, with 0 outside the mask."""
    x = tl.load(view.pointer + offsets, mask, other=0)
    if view.pointer.dtype.element_ty.primitive_bitwidth < 32:
        x = x.to(tl.float32)
    if view.negated:
        x = -x
    return x


@triton.jit
def store(view, offsets, x, mask):
    if view.negated:
        x = -x
    if view.pointer.dtype.element_ty.primitive_bitwidth < 32:
        x = x.to(tl.float32)
    tl.store(view.pointer + offsets, x.to(view.pointer.dtype.element_ty), mask)
