"""`mv` and `bias_add_grad`, which are both sums over all axes but one.

Each program sums a short run of tiles. If there are several runs, a second launch of the same
kernel adds their partial sums in float64. The shape alone decides the order, and nothing is atomic.
"""

import math

import triton
import triton.language as tl

from opweld.dtypes import DType, f64
from opweld.kernels.cuda.launches import Launches, Operand, count_tiles, tile, triton_type
from opweld.kernels.cuda.views import load, offset, store

_TILE_BYTES = 16384  # of totals, which stay in registers
_SHORTEST_RUN, _LONGEST_RUN = 4, 32  # tiles
_ENOUGH_PROGRAMS = 1024


@triton.jit
def _load_imaginary(view, offsets, mask):
    x = load(view, offsets + 1, mask)
    if view.conjugated:
        x = -x
    return x


@triton.jit
def _sums(
    out,  # [kept, runs]
    a,  # [*outer, kept, inner]
    x,  # [inner], or None for ones
    outer_sizes,
    kept: tl.int64,
    outer: tl.int64,
    inner: tl.int64,
    run: tl.int64,
    TOTAL: tl.constexpr,
    COMPLEX: tl.constexpr,
    KEPT: tl.constexpr,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
):
    program, blocks = tl.program_id(0).to(tl.int64), (kept + KEPT - 1) // KEPT
    i, across = program % blocks * KEPT + tl.arange(0, KEPT), (inner + INNER - 1) // INNER
    step = program // blocks * run
    stop = tl.minimum(step + run, (outer + OUTER - 1) // OUTER * across)
    real, imaginary = (
        tl.full((KEPT, OUTER, INNER), 0, TOTAL),
        tl.full((KEPT, OUTER, INNER), 0, TOTAL),
    )
    while step < stop:
        j = step // across * OUTER + tl.arange(0, OUTER)[None, :, None]
        k = step % across * INNER + tl.arange(0, INNER)[None, None, :]
        places = offset(j, outer_sizes, a.strides) + i[:, None, None] * a.strides[-2]
        places += k * a.strides[-1]
        inside = (i[:, None, None] < kept) & (j < outer) & (k < inner)
        term = load(a, places, inside)
        if COMPLEX:
            term_i = _load_imaginary(a, places, inside)
        if x is not None:
            weight = load(x, k * x.strides[0], k < inner)
            if COMPLEX:
                weight_i = _load_imaginary(x, k * x.strides[0], k < inner)
                term, term_i = term * weight - term_i * weight_i, term * weight_i + term_i * weight
            else:
                term *= weight
        real += term
        if COMPLEX:
            imaginary += term_i
        step += 1
    results = i * out.strides[0] + program // blocks * out.strides[1]
    store(out, results, tl.sum(tl.sum(real, 2), 1), i < kept)
    if COMPLEX:
        total_i = tl.sum(tl.sum(imaginary, 2), 1)
        store(out, results + 1, -total_i if out.conjugated else total_i, i < kept)


def _add_up(
    launches: Launches, out: Operand, a: Operand, x: Operand | None, *, splits: bool = True
) -> None:
    *outer_sizes, kept, inner = a.shape
    outer, total = math.prod(outer_sizes), a.dtype.computed
    volume = _TILE_BYTES // total.bytes
    if kept > 1 and (inner == 1 or a.strides[-2] < a.strides[-1]):
        sides = tile(volume, (kept, 64), (inner, volume), (outer, volume))
        kept_side, inner_side, outer_side = sides
    else:
        inner_side, kept_side, outer_side = tile(volume, (inner, 1024), (kept, 4), (outer, volume))
    blocks = count_tiles([kept], [kept_side])
    run = steps = count_tiles([outer, inner], [outer_side, inner_side])
    if splits:
        run = min(max(blocks * steps // _ENOUGH_PROGRAMS, _SHORTEST_RUN), _LONGEST_RUN)
    runs, totals = 1, out.along([0, None])
    if steps > run:
        runs = count_tiles([steps], [run])
        wide = DType.c128 if total.is_complex else f64 if total.is_float else total
        totals = launches.scratch(wide, (kept, runs))
    sizes = (tuple(outer_sizes), kept, outer, inner, run)
    constants = (triton_type(total), total.is_complex, kept_side, outer_side, inner_side)
    launches.add(_sums, blocks * runs, totals, a, x, *sizes, *constants)
    if runs > 1:
        _add_up(launches, out, totals.along([None, 0, 1]), None, splits=False)


def mv(launches: Launches, out: Operand, a: Operand, x: Operand) -> None:
    _add_up(launches, out, a.along([None, 0, 1]), x)


def bias_add_grad(launches: Launches, out: Operand, grad: Operand, *, data_format: str) -> None:
    """`grad` comes with its channels last, and its other axes in their order in memory."""
    assert data_format == "NHWC"
    summed = [axis for axis, size in enumerate(grad.shape[:-1]) if size != 1]
    *outer, inner = [None] * (2 - len(summed)) + summed
    _add_up(launches, out, grad.along([*outer, -1, inner]), None)
