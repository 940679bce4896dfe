"""`cdist` and `cdist_backward`, computed from differences to avoid cancellation.

The differences of a tile exist only in registers. Each element of a result belongs to one program.
"""

import math

import numpy as np
import triton
import triton.language as tl

from opweld.dtypes import DType
from opweld.kernels.cuda.launches import (
    Launches,
    Operand,
    count_tiles,
    tile,
    triton_type,
    without_padding,
)
from opweld.kernels.cuda.views import load, offset, own_tile, rows_of, store
from opweld.kernels.distances.p_norms import smallest_exact

# A kernel is compiled for one of these values of P. With `_ANY`, it reads p when it runs.
_INFINITE, _ANY = tl.constexpr(math.inf), tl.constexpr(-1.0)
_TUNED = (0, 1, 2, math.inf)
_RUN = tl.constexpr(32)  # steps in one partial sum
_WARPS = 8


@triton.jit
def _divide(x, y):
    """Rounded correctly, which `/` is not in float32."""
    return tl.div_rn(x, y) if x.dtype == tl.float32 else x / y


@triton.jit
def _power(x, p):
    return tl.exp2(tl.log2(x) * p)


@triton.jit
def _sign(d):
    """The sign of `d`, or `d` itself where that is 0 or NaN."""
    return tl.where(d > 0, 1.0, tl.where(d < 0, -1.0, d))


@triton.jit
def _differences(pairs, start, DEPTH: tl.constexpr):
    """The differences as [columns, rows of x1, rows of x2], with 0 past the last column.

    Loading matrices and then broadcasting them keeps each pair's columns in one thread.
    """
    x1, x2, lefts, rights, has_left, has_right, depth = pairs
    k = start + tl.arange(0, DEPTH)[:, None]
    left = load(x1, lefts + k * x1.strides[-1], has_left & (k < depth))
    right = load(x2, rights + k * x2.strides[-1], has_right & (k < depth))
    return left[:, :, None] - right[:, None, :]


@triton.jit
def _largest(pairs, depth, zeros, DEPTH: tl.constexpr):
    """The largest |difference|. Compared as unsigned integers, so that NaN is the largest."""
    BITS: tl.constexpr = tl.uint32 if zeros.dtype == tl.float32 else tl.uint64
    largest, start = zeros.to(BITS, bitcast=True), tl.full((), 0, tl.int64)
    while start < depth:
        d = _differences(pairs, start, DEPTH)
        largest = tl.maximum(largest, tl.max(tl.abs(d).to(BITS, bitcast=True), 0))
        start += DEPTH
    return largest.to(zeros.dtype, bitcast=True)


@triton.jit
def _total(pairs, depth, zeros, unit, p, P: tl.constexpr, DEPTH: tl.constexpr):
    """The sum of the differences' powers. Each is first divided by `unit`, if that is given."""
    total, start = zeros, tl.full((), 0, tl.int64)
    while start < depth:
        run, stop = zeros, tl.minimum(start + _RUN * DEPTH, depth)
        while start < stop:
            d = _differences(pairs, start, DEPTH)
            if unit is not None:
                d = _divide(d, unit[None, :, :])
            if P == 0:
                terms = tl.where(tl.abs(d) > 0, 1.0, d)
            elif P == 1:
                terms = tl.abs(d)
            elif P == 2:
                terms = d * d
            else:
                terms = _power(tl.abs(d), p.to(d.dtype))
            run += tl.sum(terms, 0)
            start += DEPTH
        total += run
    return total


@triton.jit
def _root(x):
    return tl.sqrt_rn(x) if x.dtype == tl.float32 else tl.sqrt(x)


@triton.jit
def _scaled(pairs, depth, zeros, p, P: tl.constexpr, DEPTH: tl.constexpr):
    """The distance, scaled by the largest difference so that no power overflows or underflows."""
    largest = _largest(pairs, depth, zeros, DEPTH)
    total = _total(pairs, depth, zeros, largest, p, P, DEPTH)
    if P == 2:
        distance = largest * _root(total)
    else:
        half = _power(total.to(tl.float64), 0.5 / p)  # at a small p, the whole root could overflow
        distance = (largest * half * half).to(zeros.dtype)
    return tl.where((largest > 0) & (largest < _INFINITE), distance, largest)


@triton.jit
def _cdist(
    out,
    x1,
    x2,
    batch,
    rows: tl.int64,
    others: tl.int64,
    depth: tl.int64,
    p: tl.float64,
    P: tl.constexpr,
    TOTAL: tl.constexpr,
    SMALLEST: tl.constexpr,
    ROWS: tl.constexpr,
    OTHERS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    which, i, j = own_tile(rows, others, ROWS, OTHERS)
    left, right = i[None, :], j[None, :]
    lefts, rights = rows_of(x1, which, batch, left), rows_of(x2, which, batch, right)
    pairs = (x1, x2, lefts, rights, left < rows, right < others, depth)
    zeros, p = tl.full((ROWS, OTHERS), 0, TOTAL), tl.full((), p, tl.float64)
    inside = (i[:, None] < rows) & (j[None, :] < others)
    if P == _INFINITE:
        distance = _largest(pairs, depth, zeros, DEPTH)
    elif P == _ANY:
        distance = _scaled(pairs, depth, zeros, p, P, DEPTH)
    else:
        distance = _total(pairs, depth, zeros, None, p, P, DEPTH)
    if P == 2:
        doubtful = inside & ~((distance > tl.full((), SMALLEST, TOTAL)) & (distance < _INFINITE))
        distance = _root(distance)
        if tl.max(doubtful.to(tl.int32)) > 0:
            distance = tl.where(doubtful, _scaled(pairs, depth, zeros, p, P, DEPTH), distance)
    places = rows_of(out, which, batch, i[:, None]) + j[None, :] * out.strides[-1]
    store(out, places, distance, inside)


@triton.jit
def _terms(d, g, distance, p, P: tl.constexpr, TINY: tl.constexpr):
    """The gradient's terms. `g` and `distance` have an element for each pair of rows."""
    if P == 1:
        terms = _sign(d) * g
    elif P == 2:
        # Neither g / D nor 1 / D would stay in range, so d and D are first scaled to about 1.
        tiny = tl.full((), TINY, d.dtype)
        scale = tl.where(distance == 0, 1.0, 1 / tl.minimum(tl.maximum(distance, tiny), 1 / tiny))
        terms = d * scale * tl.where(distance == 0, 0.0, _divide(g, distance * scale))
    else:
        if P == _INFINITE:
            slope = tl.where(tl.abs(d) == distance, _sign(d), 0.0)
        else:
            ratio = _divide(tl.abs(d), distance)
            slope = tl.where(ratio > 0, _power(ratio, (p - 1).to(d.dtype)), ratio) * _sign(d)
            slope = tl.where(distance == 0, 0.0, slope)
        terms = slope * tl.where(distance > 0, g, distance)
    return terms


@triton.jit
def _cdist_backward(
    out,
    grad,
    x1,
    x2,
    dist,
    batch,
    rows: tl.int64,
    others: tl.int64,
    depth: tl.int64,
    p: tl.float64,
    P: tl.constexpr,
    TOTAL: tl.constexpr,
    TINY: tl.constexpr,
    ROWS: tl.constexpr,
    OTHERS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    which, i, k = own_tile(rows, depth, ROWS, DEPTH)
    total = tl.full((ROWS, DEPTH), 0, TOTAL)
    if P != 0:
        row, column, p = i[:, None, None], k[None, :, None], tl.full((), p, tl.float64)
        lefts = rows_of(x1, which, batch, row) + column * x1.strides[-1]
        left = load(x1, lefts, (row < rows) & (column < depth))
        rights = offset(which, batch, x2.strides) + column * x2.strides[-1]
        grads, dists = rows_of(grad, which, batch, row), rows_of(dist, which, batch, row)
        start = tl.full((), 0, tl.int64)
        while start < others:
            run = tl.full((ROWS, DEPTH, OTHERS), 0, TOTAL)
            stop = tl.minimum(start + _RUN * OTHERS, others)
            while start < stop:
                j = start + tl.arange(0, OTHERS)[None, None, :]
                is_pair = (row < rows) & (j < others)
                d = left - load(x2, rights + j * x2.strides[-2], (column < depth) & (j < others))
                g = load(grad, grads + j * grad.strides[-1], is_pair).to(TOTAL)
                distance = load(dist, dists + j * dist.strides[-1], is_pair)
                run += tl.where(j < others, _terms(d, g, distance, p, P, TINY), 0.0)
                start += OTHERS
            total += tl.sum(run, 2)
    places = rows_of(out, which, batch, i[:, None]) + k[None, :] * out.strides[-1]
    store(out, places, total, (i[:, None] < rows) & (k[None, :] < depth))


def _norm(p: float, total: DType) -> tuple[float, float, object]:
    """A kernel's p, P and TOTAL."""
    return min(max(p, 1e-30), 1e30), float(p) if p in _TUNED else _ANY.value, triton_type(total)


def cdist(launches: Launches, out: Operand, x1: Operand, x2: Operand, *, p: float) -> None:
    out, x1, x2 = without_padding(out, x1, x2)
    (*batch, rows, others), depth, total = out.shape, x1.shape[-1], x1.dtype.computed
    (depth_side,) = tile(8, (depth, 8))
    sides = tile((8192 if p in _TUNED else 4096) // total.bytes, (rows, 32), (others, 64))
    programs = count_tiles(out.shape, [1] * len(batch) + sides)
    sizes = (tuple(batch), rows, others, depth)
    constants = (*_norm(p, total), smallest_exact(total), *sides, depth_side)
    launches.add(_cdist, programs, out, x1, x2, *sizes, *constants, warps=_WARPS)


def cdist_backward(
    launches: Launches,
    out: Operand,
    grad: Operand,
    x1: Operand,
    x2: Operand,
    dist: Operand,
    *,
    p: float,
) -> None:
    total = x1.dtype.computed
    if p == math.inf and total is not x1.dtype:
        # A stored distance of a half type is rounded, and may then equal no difference.
        dist = launches.scratch(total, dist.shape)
        cdist(launches, dist, x1, x2, p=p)
    out, grad, x1, x2, dist = without_padding(out, grad, x1, x2, dist)
    (*batch, rows, depth), others = out.shape, x2.shape[-2]
    sides = tile(32768 // total.bytes, (others, 32), (rows, 8), (depth, 32))
    others_side, rows_side, depth_side = sides
    programs = count_tiles(out.shape, [1] * len(batch) + [rows_side, depth_side])
    sizes, tiny = (tuple(batch), rows, others, depth), float(np.finfo(total.numpy).tiny)
    constants = (*_norm(p, total), tiny, rows_side, others_side, depth_side)
    launches.add(
        _cdist_backward, programs, out, grad, x1, x2, dist, *sizes, *constants, warps=_WARPS
    )
