"""Reductions, running totals and sorting."""

from collections.abc import Callable, Sequence
from typing import Any

from opweld import opset
from opweld.dtypes import DType, boolean, i64
from opweld.formats.aten.table import (
    Out,
    Scalar,
    arithmetic,
    axes_of,
    need,
    tensor,
    translates,
    widened,
    with_axis,
)
from opweld.ir import Size, Trait, Value
from opweld.ir.sizes import product
from opweld.opset.elementwise import is_nan
from opweld.opset.indexing import checked_index, gather_elements, positions
from opweld.opset.ordering import arg_extreme, cumulative, sorted_along
from opweld.opset.views import flattened

Dims = int | Sequence[int] | None


def _sum(x: Value, *, axes: tuple[int, ...]) -> Value:
    """A bias's gradient has a kernel of its own, unless the sum can fuse with what it adds up."""
    kept = [axis for axis in range(x.rank) if axis not in axes]
    source = x.producer
    fuses = source and source.definition.has(Trait.ELEMENTWISE) and not x.uses
    if x.rank > 1 and kept in ([1], [x.rank - 1]) and x.dtype.is_float and not fuses:
        return opset.bias_add_grad(x, data_format="NCHW" if kept == [1] else "NHWC")
    return opset.reduce_sum(x, axes=axes)


def _assume_elements(out: Out, x: Value, axes: Sequence[int]) -> None:
    for axis in axes:
        out.assume(x.shape[axis] - 1, "an axis has elements to choose from")


def _reduction(names: str, reduce: Callable[..., Value]) -> None:
    @translates(*names.split())
    def translate(out: Out, x: Value, dim: Dims = None, keepdim: bool = False, **_: Any) -> Value:
        # A mean alone does not round its terms to a narrow result's dtype.
        x = tensor(x if reduce is opset.mean else tensor(x, out.dtype), arithmetic(out.dtype))
        every = "prims" not in str(out.node.target)
        axes = axes_of(x, dim) if dim or dim == 0 or every else ()
        if reduce in (opset.reduce_max, opset.reduce_min):
            _assume_elements(out, x, axes)
        return opset.reshape(reduce(x, axes=axes), shape=out.shape)


_reduction("sum prims.sum", _sum)
_reduction("mean", opset.mean)
_reduction("prod prims.prod", opset.reduce_prod)
_reduction("amax max.default prims.amax", opset.reduce_max)
_reduction("amin min.default prims.amin", opset.reduce_min)


@translates("any")
def any_(out: Out, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    axes = () if dim is not None and dim != 0 and not dim else axes_of(x, dim)
    found = opset.reduce_max(tensor(tensor(x, boolean), DType.u8), axes=axes)
    return opset.reshape(found, shape=out.shape)


@translates(
    *("var.correction", "var_mean.correction", "std.correction", "std_mean.correction", "prims.var")
)
def variance(
    out: Out, x: Value, dim: Dims = None, *, correction: Scalar | None = None, keepdim: bool = False
) -> Value | tuple[Value, Value]:
    """In float64, as in eager, where squares do not overflow. Normalising layers use float32."""
    name, axes = str(out.node.target), axes_of(x, dim)
    x = widened(x) if "_norm" in str(out.node.meta.get("original_aten")) else tensor(x, DType.f64)
    average = opset.mean(x, axes=axes)
    centred, count = x - average, tensor(product(x.shape[axis] for axis in axes), x.dtype)
    freedom = opset.maximum(count - tensor(1 if correction is None else correction, x.dtype), 0)
    spread, average = (
        opset.reshape(each, shape=out.shape)
        for each in (opset.reduce_sum(centred * centred, axes=axes) / freedom, average)
    )
    spread = opset.sqrt(spread) if "std" in name else spread
    return (spread, average) if "mean" in name else spread


def _is_for_largest(out: Out) -> bool:
    return "max" in str(out.node.target)


@translates("argmax", "argmin")
def argmax(out: Out, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    x, axis = with_axis(flattened(x) if dim is None else x, dim or 0)
    _assume_elements(out, x, [axis])
    index = arg_extreme(widened(x), axis=axis, largest=_is_for_largest(out))
    return opset.reshape(index, shape=out.shape)


@translates("max.dim", "min.dim")
def extreme(out: Out, x: Value, dim: int, keepdim: bool = False) -> tuple[Value, Value]:
    reduce = opset.reduce_max if _is_for_largest(out) else opset.reduce_min
    best = opset.reshape(reduce(widened(x), axes=axes_of(x, dim)), shape=out.shape)
    return best, argmax(out, x, dim)


@translates("cumsum", "cumprod")
def cumsum(out: Out, x: Value, dim: int, **_: Any) -> Value:
    x, axis = with_axis(widened(tensor(x, out.dtype)), dim)
    return cumulative(x, axis=axis, combine="add" if "sum" in str(out.node.target) else "mul")


@translates("cummax", "cummin")
def cummax(out: Out, x: Value, dim: int) -> tuple[Value, Value]:
    x, axis = with_axis(widened(x), dim)
    best = cumulative(x, axis=axis, combine="max" if _is_for_largest(out) else "min")
    reached = opset.logical_or(opset.equal(x, best), is_nan(x))
    return best, cumulative(
        opset.where(reached, positions(x.shape, axis), tensor(0, i64)), axis=axis, combine="max"
    )


def _sorted(
    x: Value, dim: int, descending: bool, start: Size = 0, count: Size | None = None
) -> tuple[Value, Value]:
    x, axis = with_axis(x, dim)
    return sorted_along(x, axis, descending=descending, start=start, count=count, keys=widened(x))


@translates("sort.default", "sort.stable")
def sort(
    out: Out, x: Value, dim: int = -1, descending: bool = False, *, stable: bool | None = None
) -> tuple[Value, Value]:
    return _sorted(x, dim, descending)


@translates("topk")
def topk(
    out: Out, x: Value, k: Size, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Value, Value]:
    return _sorted(x, dim, largest, 0, k)


@translates("kthvalue")
def kthvalue(
    out: Out, x: Value, k: Size, dim: int = -1, keepdim: bool = False
) -> tuple[Value, Value]:
    return _sorted(x, dim, False, k - 1, 1)


@translates("searchsorted.Tensor", "searchsorted.Scalar")
def searchsorted(
    out: Out,
    edges: Value,
    x: Scalar,
    *,
    right: bool = False,
    side: str | None = None,
    sorter: Value | None = None,
    **_: Any,
) -> Value:
    """By bisection: one step for each bit of the count."""
    count = edges.shape[-1]
    need(
        isinstance(count, int) and isinstance(x, Value) and x.dtype is edges.dtype,
        "its operands vary",
    )
    assert isinstance(count, int) and isinstance(x, Value)
    if sorter is not None:
        edges = gather_elements(edges, checked_index(sorter, size=count, wrap=False), axis=-1)
    edges = widened(edges)
    x, below = widened(x), opset.broadcast_to(tensor(0, i64), shape=x.shape)
    for bit in reversed(range(count.bit_length())):
        trial = opset.minimum(below + (1 << bit), count)
        edge = (opset.gather if edges.rank == 1 else gather_elements)(edges, trial - 1, axis=-1)
        stops = opset.less(x, edge) if right or side == "right" else opset.less_equal(x, edge)
        below = opset.where(stops, below, trial)
    return below


@translates("bucketize")
def bucketize(out: Out, x: Scalar, edges: Value, **options: Any) -> Value:
    if not isinstance(x, Value):
        need(edges.dtype.is_float or isinstance(x, int), "its operands differ in dtype")
        x = tensor(x, edges.dtype)
    return searchsorted(out, edges, x, **options)
