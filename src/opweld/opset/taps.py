"""Separable filters that are given as tables. Resizing and sampling come down to them."""

import itertools
from collections.abc import Sequence
from functools import reduce

from opweld.dtypes import DType, f32, f64, i64
from opweld.ir import Shape, Size, Value, check, composite
from opweld.ir.requirements import require_equal
from opweld.ir.sizes import greatest, product
from opweld.opset import elementwise as e
from opweld.opset.indexing import gather
from opweld.opset.libm import round_even
from opweld.opset.reductions import lowest, reduce_max, reduce_sum
from opweld.opset.sources import literal, tensor_of
from opweld.opset.views import broadcast_to, moved_axis, provided, reshape, squeeze, unsqueeze


def weight_type(x: Value) -> DType:
    """The dtype that its elements are mixed in."""
    return f64 if x.dtype is f64 else f32


def rounded_to(y: Value, dtype: DType) -> Value:
    """Integers round to the nearest."""
    return e.as_dtype(round_even(y) if y.dtype.is_float and not dtype.is_float else y, dtype)


def _split(x: Value, tables: Sequence[Value], axes: int) -> tuple[Sequence[Value], Sequence[Value]]:
    """Into the indices and the weights."""
    check(len(tables) in (axes, 2 * axes), f"needs tables for {axes} axes")
    indices, weights = tables[:axes], tables[axes:]
    check(all(each.dtype is i64 for each in indices), "the indices must be i64")
    for index, weight in zip(indices, weights, strict=False):
        check(weight.dtype is weight_type(x), f"the weights must be {weight_type(x)}")
        check(weight.rank == index.rank, "the weights and the indices differ in rank")
        for sizes in zip(weight.shape, index.shape, strict=True):
            require_equal(*sizes, "there are {} weights for {} indices")
    return indices, weights


def _within(index: Value, size: Size) -> Value:
    return e.clipped(index, 0, tensor_of(size - 1))


def _unless_empty(x: Value, size: Size, samples: Size) -> Value:
    return provided(x, margin=greatest(size - 1, -samples), otherwise="there is nothing to sample")


@composite
def gather_taps(x: Value, *tables: Value, axes: tuple[int, ...], dtype: DType) -> Value:
    """Along each of one or two axes, the weighted sum of the elements at some indices.

    `tables` are the indices for each axis and then the weights for each, all [taps, new size].
    A negative index adds nothing, and one past the end stands for the last. With no weights there
    is one tap, whose element is copied.
    """
    check(len(axes) in (1, 2), "needs one axis or two")
    check(all(table.rank == 2 for table in tables), "the tables must have rank 2")
    indices, weights = _split(x, tables, len(axes))
    is_copy = dtype is x.dtype and all(index.shape[0] == 1 for index in indices)
    check(weights or is_copy, "needs weights, for several taps or another dtype")
    y = e.as_dtype(x, weight_type(x)) if weights else x
    for i, (axis, index) in enumerate(zip(axes, indices, strict=True)):
        size, rest = x.shape[axis], range(2, 1 + x.rank - axis)
        y = gather(_unless_empty(y, size, index.shape[1]), _within(index, size), axis=axis)
        if weights:
            y *= unsqueeze(reshape(weights[i], shape=index.shape), rest)
        y = e.where(unsqueeze(e.less(index, 0), rest), literal(0, y.dtype), y)
        y = squeeze(reduce_sum(y, axes=(axis,)) if weights else y, [axis])
    return rounded_to(y, dtype)


def corners(x: Value, images: Value, *tables: Value) -> tuple[Value, Value, Value | None]:
    """`x` with a row for each pixel, and each corner's row, or -1 if it adds nothing, and weight.

    The operands are those of `sample_taps`. Corners have an axis of taps for each spatial one.
    """
    count, channels, *space = x.shape
    indices, weights = (
        [unsqueeze(table, sorted({*range(len(space))} - {i})) for i, table in enumerate(each)]
        for each in _split(x, tables, len(space))
    )
    row = _within(images, count)
    for size, index in zip(space, indices, strict=True):
        row = row * tensor_of(size) + _within(index, size)
    row = e.where(e.less(reduce(e.minimum, indices, images), 0), literal(-1, i64), row)
    pixels = reshape(moved_axis(x, 1, -1), shape=(count * product(space), channels))
    pixels = _unless_empty(pixels, pixels.shape[0], product(row.shape[len(space) :]))
    return pixels, row, broadcast_to(reduce(e.mul, weights), shape=row.shape) if weights else None


def corner_terms(x: Value, images: Value, *tables: Value, otherwise: float = 0) -> Value:
    """What `sample_taps` mixes."""
    pixels, row, weight = corners(x, images, *tables)
    terms = gather(pixels, row, axis=0)
    if weight:
        terms = e.as_dtype(terms, weight.dtype) * unsqueeze(weight, [-1])
    return e.where(unsqueeze(e.less(row, 0), [-1]), literal(otherwise, terms.dtype), terms)


@composite
def sample_taps(x: Value, images: Value, *tables: Value) -> Value:
    """[batch, channels, *space] at some points, as [*points, channels].

    `images` index the batch. `tables` are as for `gather_taps`, for each spatial axis, but are
    [taps, *points]. With no weights, a point has the largest of its taps, or 0 if none counts.
    """
    check(x.rank > 2 and images.dtype is i64, "needs a spatial axis, and i64 images")
    ranks = {table.rank - 1 for table in tables}
    check(len(ranks) == 1 and min(ranks) >= max(images.rank, 1), "the points differ in rank")
    axes = tuple(range(x.rank - 2))
    if len(tables) > len(axes):
        mixed = reduce_sum(corner_terms(x, images, *tables), axes=axes)
    elif all(table.shape[0] == 1 for table in tables):
        mixed = corner_terms(x, images, *tables)
    else:
        mixed = reduce_max(corner_terms(x, images, *tables, otherwise=lowest(x.dtype)), axes=axes)
        last_row = reduce_max(corners(x, images, *tables)[1], axes=axes)
        mixed = e.where(unsqueeze(e.less(last_row, 0), [-1]), literal(0, x.dtype), mixed)
    return rounded_to(squeeze(mixed, axes), x.dtype)


@composite
def repeat_each(x: Value, *, times: Shape) -> Value:
    """Each element becomes a block of this shape."""
    check(len(times) == x.rank > 0, f"needs a count for each of {x.rank} axes")
    pairs = list(zip(x.shape, times, strict=True))
    spread = unsqueeze(x, range(1, 2 * x.rank, 2))
    blocks = broadcast_to(spread, shape=tuple(itertools.chain(*pairs)))
    return reshape(blocks, shape=tuple(map(product, pairs)))
