"""Determinants, by Gaussian elimination with the largest element of each column as its pivot."""

from opweld.dsl.control import loop, vectors, when
from opweld.dsl.function import target
from opweld.dsl.layout import Run
from opweld.dsl.values import Int, Val, Var, fma, val, where
from opweld.dsl.view import Point, View, unravel
from opweld.dtypes import FLOATS, f64
from opweld.ir import Size
from opweld.ir.sizes import product, round_up
from opweld.kernels.core.group import Epilogue
from opweld.kernels.core.registry import Form, kernel
from opweld.kernels.core.rows import Rows
from opweld.kernels.core.task import scratch, share
from opweld.opset import products


@kernel(products.determinant, Form.WHOLE, dtypes=FLOATS)
def determinant(out: Epilogue, x: View) -> None:
    *batch, _, size = x.shape
    lanes, count = target().tiling.lanes(x.dtype), product(batch)
    pitch = round_up(size, lanes)
    a = Rows(scratch(x.dtype.computed, size * pitch), pitch)
    with loop(*share(count, cycles=count * size * size * (pitch // lanes + 4))) as number:
        index = unravel(number, [Run(*each) for each in enumerate(batch)])
        with loop(size) as i:

            def copy(at: Val, filled: Int) -> None:
                part = x.matrix(index).load(Point({0: i}).along(1, at, lanes, filled))
                (a.row(i) + at).store(part.splat(lanes))

            vectors(size, lanes, copy)
        total = Var(val(1, f64))  # a partial product may overflow where the whole does not
        with loop(size) as k:
            total.set(total * _eliminate(a, k, size, lanes).to(f64))
        out.view.store(Point(index), total.to(x.dtype.computed))


def _eliminate(a: Rows, k: Val, size: Size, lanes: int) -> Val:
    """Clear column `k` below the diagonal. Gives the pivot, negated if two rows changed places."""
    best, pivot, first = Var(k), Var(a.row(k)[k]), k - k % lanes
    with loop(k + 1, size) as i:
        is_larger = abs(a.row(i)[k]) > abs(pivot)
        best.set(where(is_larger, i, best))
        pivot.set(where(is_larger, a.row(i)[k], pivot))
    with when(best != k), loop(first, size, lanes) as j:
        upper, lower = a.row(k) + j, a.row(best) + j
        moved = upper.load(lanes)
        upper.store(lower.load(lanes))
        lower.store(moved)
    with loop(k + 1, size) as i:
        factor = a.row(i)[k] / where(pivot == 0, 1, -pivot)
        with loop(first, size, lanes) as j:
            place = a.row(i) + j
            place.store(fma(factor, (a.row(k) + j).load(lanes), place.load(lanes)))
    return where(best == k, pivot, -pivot)
