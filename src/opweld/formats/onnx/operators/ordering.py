"""Operators that search, sort or accumulate along an axis."""

from collections.abc import Callable

from opweld import opset
from opweld.formats.common.size_operands import size_in, static_axis
from opweld.formats.onnx.table import translates
from opweld.ir import Value
from opweld.opset import narrow
from opweld.opset.indexing import padded
from opweld.opset.ordering import cumulative, place_of_extreme, sorted_along
from opweld.opset.unique import unique
from opweld.opset.views import flattened, flipped


def _extreme(largest: bool) -> Callable[..., Value]:
    def translate(
        x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Value:
        place = place_of_extreme(x, axis, largest=largest, last=bool(select_last_index))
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
    count = k if isinstance(k, int) else size_in(k)
    return [*sorted_along(x, axis, descending=bool(largest), count=count)]


@translates("Unique")
def distinct(x: Value, *, axis: int | None = None, sorted: int = 1) -> list[Value]:
    x, axis = (flattened(x), 0) if axis is None else (x, axis)
    return unique(x, axis, sort=bool(sorted))
