"""Operators that search, sort or accumulate along an axis."""

from collections.abc import Callable

from opweld import opset
from opweld.dtypes import boolean, i64, u8
from opweld.formats.common.size_operands import size_in, static_axis
from opweld.formats.onnx.table import translates
from opweld.ir import Value, count_axis
from opweld.ir.sizes import product
from opweld.opset import as_dtype, gather, narrow, tensor_of
from opweld.opset.indexing import filled, gather_elements, padded, scatter
from opweld.opset.loops import scan
from opweld.opset.ordering import arg_extreme, argsort, cumulative
from opweld.opset.views import flattened, flipped, moved_axis, provided


def _extreme(largest: bool) -> Callable[..., Value]:
    def translate(
        x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Value:
        size = x.shape[count_axis(axis, x.rank)]
        x = provided(x, margin=size - 1, otherwise="an empty axis has no extreme")
        place = arg_extreme(
            flipped(x, axis) if select_last_index else x, axis=axis, largest=largest
        )
        place = tensor_of(size - 1) - place if select_last_index else place
        return place if keepdims else opset.squeeze(place, [axis])

    return translate


def _running(combine: str, identity: int) -> Callable[..., Value]:
    def translate(x: Value, along: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
        axis = static_axis(along, x.rank)
        x = flipped(x, axis) if reverse else x
        if exclusive:
            x = narrow(padded(x, axis, 1, 0, identity), axis=axis, start=0, count=x.shape[axis])
        totals = cumulative(x, axis=axis, combine=combine)
        return flipped(totals, axis) if reverse else totals

    return translate


translates("ArgMax")(_extreme(largest=True))
translates("ArgMin")(_extreme(largest=False))
translates("CumSum")(_running("add", 0))
translates("CumProd")(_running("mul", 1))


@translates("TopK")
def top(
    x: Value, k: Value | int, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[Value]:
    order = argsort(x, axis=axis, descending=bool(largest))
    indices = narrow(order, axis=axis, start=0, count=k if isinstance(k, int) else size_in(k))
    return [gather_elements(x, indices, axis=axis), indices]


def _lexical_order(rows: Value) -> Value:
    """By a stable sort on each column, from the last."""
    count, width = rows.shape

    def by_column(trip: Value, order: Value) -> tuple[list[Value], list[Value]]:
        keys = gather(gather(rows, -1 - trip, axis=1), order, axis=0)
        return [gather(order, argsort(keys, axis=0), axis=0)], []

    return scan(width, [opset.iota(count=count)], by_column)[0][0]


@translates("Unique")
def unique(x: Value, *, axis: int | None = None, sorted: int = 1) -> list[Value]:
    x, axis = (flattened(x), 0) if axis is None else (x, axis)
    slices = moved_axis(as_dtype(x, u8) if x.dtype is boolean else x, axis, 0)
    count = slices.shape[0]
    rows = opset.reshape(slices, shape=(count, product(slices.shape[1:])))
    order = _lexical_order(rows)
    here, before = (
        gather(
            rows, gather(order, opset.maximum(opset.iota(count=count) - back, 0), axis=0), axis=0
        )
        for back in (0, 1)
    )
    both_nan = opset.logical_not(
        opset.logical_or(opset.equal(here, here), opset.equal(before, before))
    )
    alike = as_dtype(opset.logical_or(opset.equal(here, before), both_nan), i64)
    differs = opset.equal(flattened(opset.reduce_min(alike, axes=(1,))), 0)
    is_first = opset.logical_or(differs, opset.equal(opset.iota(count=count), 0))
    starts = flattened(opset.nonzero(is_first))
    group = cumulative(as_dtype(is_first, i64), axis=0, combine="add") - 1
    firsts = gather(order, starts, axis=0)
    if not sorted:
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
