"""`matmul`. Each program has one tile of the result, and the whole of its depth."""

import triton
import triton.language as tl

from opweld.dtypes import f32
from opweld.kernels.cuda.launches import (
    INTERPRETED,
    Launches,
    Operand,
    count_tiles,
    tile,
    triton_type,
    without_padding,
)
from opweld.kernels.cuda.views import offset, own_tile, rows_of, store

_LEAST_SIDE = 16  # of an operand of `tl.dot`
_WIDENS = tl.constexpr(INTERPRETED)  # the interpreter would multiply bfloat16's bits as integers


@triton.jit
def _matmul(
    out,
    a,
    b,
    batch,
    rows: tl.int64,
    columns: tl.int64,
    depth: tl.int64,
    TOTAL: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    which, i, j = own_tile(rows, columns, ROWS, COLUMNS)
    i, j, k = i[:, None], j[None, :], tl.arange(0, DEPTH).to(tl.int64)
    lefts = a.pointer + rows_of(a, which, batch, i)
    rights = b.pointer + offset(which, batch, b.strides) + j * b.strides[-1]
    total = tl.full((ROWS, COLUMNS), 0, TOTAL)
    for start in range(0, depth, DEPTH):
        across, down = start + k[None, :], start + k[:, None]
        left = tl.load(lefts + across * a.strides[-1], (i < rows) & (across < depth), other=0)
        right = tl.load(rights + down * b.strides[-2], (down < depth) & (j < columns), other=0)
        if _WIDENS:
            left, right = left.to(TOTAL), right.to(TOTAL)
        total = tl.dot(left, right, total, input_precision=PRECISION, out_dtype=TOTAL)
    if a.negated != b.negated:
        total = -total
    places = rows_of(out, which, batch, i) + j * out.strides[-1]
    store(out, places, total, (i < rows) & (j < columns))


def matmul(launches: Launches, out: Operand, a: Operand, b: Operand) -> None:
    out, a, b = without_padding(out, a, b)
    (*batch, rows, columns), depth = out.shape, a.shape[-1]
    launches.uses_tf32 = launches.allows_tf32 and a.dtype is f32
    side = 128 if launches.uses_tf32 or a.dtype.bytes == 2 else 64
    sides = [max(tile(side, (size, side))[0], _LEAST_SIDE) for size in (rows, columns)]
    # Only a `for` loop is pipelined, and with NumPy 2.4 the interpreter needs its bound constant.
    sizes = (tuple(batch), rows, columns, tl.constexpr(depth) if INTERPRETED else depth)
    precision = "tf32" if launches.uses_tf32 else "ieee"
    constants = (triton_type(a.dtype.computed), precision, *sides, 32 if side == 128 else 16)
    programs = count_tiles(out.shape, [1] * len(batch) + sides)
    launches.add(
        _matmul, programs, out, a, b, *sizes, *constants, warps=8 if min(sides) == 128 else 4
    )
