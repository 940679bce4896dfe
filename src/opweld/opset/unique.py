"""The distinct slices of a tensor."""

from opweld.dtypes import boolean, i64, u8
from opweld.ir import Value
from opweld.ir.sizes import product
from opweld.opset.elementwise import as_dtype, equal, is_nan, logical_and, logical_or, maximum
from opweld.opset.indexing import filled, gather, nonzero, scatter
from opweld.opset.loops import scan
from opweld.opset.ordering import argsort, cumulative
from opweld.opset.reductions import reduce_min
from opweld.opset.sources import iota
from opweld.opset.views import flattened, moved_axis, reshape


def _lexical_order(rows: Value) -> Value:
    """By a stable sort on each column, from the last."""
    count, width = rows.shape

    def by_column(trip: Value, order: Value) -> tuple[list[Value], list[Value]]:
        keys = gather(gather(rows, -1 - trip, axis=1), order, axis=0)
        return [gather(order, argsort(keys, axis=0), axis=0)], []

    return scan(width, [iota(count=count)], by_column)[0][0]


def unique(x: Value, axis: int, *, sort: bool) -> list[Value]:
    """The slices, the first place of each, which one each place has, and how many places each has.

    They are sorted, or else come as they first appear. All NaNs are alike.
    """
    slices = moved_axis(as_dtype(x, u8) if x.dtype is boolean else x, axis, 0)
    count = slices.shape[0]
    rows = reshape(slices, shape=(count, product(slices.shape[1:])))
    order = _lexical_order(rows)
    here, before = (
        gather(rows, gather(order, maximum(iota(count=count) - back, 0), axis=0), axis=0)
        for back in (0, 1)
    )
    both_nan = logical_and(is_nan(here), is_nan(before))
    alike = as_dtype(logical_or(equal(here, before), both_nan), i64)
    differs = equal(flattened(reduce_min(alike, axes=(1,))), 0)
    is_first = logical_or(differs, equal(iota(count=count), 0))
    starts = flattened(nonzero(is_first))
    group = cumulative(as_dtype(is_first, i64), axis=0, combine="add") - 1
    firsts = gather(order, starts, axis=0)
    if not sort:
        appearance = argsort(firsts, axis=0)
        firsts, group = (
            gather(firsts, appearance, axis=0),
            gather(argsort(appearance, axis=0), group, axis=0),
        )
    inverse = scatter(order, order, group, axis=0)
    counts = scatter(
        filled(starts.shape, 0, i64), group, filled((count,), 1, i64), axis=0, combine="add"
    )
    return [gather(x, firsts, axis=axis), firsts, inverse, counts]
