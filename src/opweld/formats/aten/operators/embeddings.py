"""Embeddings and bags of them, with their gradients."""

from enum import IntEnum
from typing import Any

from opweld import opset
from opweld.dtypes import i64
from opweld.formats.aten.operators.assertions import ensure_all
from opweld.formats.aten.operators.indexing import from_zero
from opweld.formats.aten.table import Out, filled, need, tensor, translates, widened
from opweld.ir import Size, Value
from opweld.ir.sizes import product
from opweld.opset.indexing import gather_elements, padded, positions, scatter
from opweld.opset.ordering import cumulative
from opweld.opset.reductions import lowest


class _Mode(IntEnum):
    SUM, MEAN, MAX = range(3)


@translates("embedding")
def embedding(out: Out, weight: Value, indices: Value, *_: Any) -> Value:
    return opset.gather(weight, from_zero(indices, weight.shape[0]), axis=0)


@translates("embedding_dense_backward")
def embedding_backward(
    out: Out, grad: Value, indices: Value, count: Size, padding: Size, by_frequency: bool
) -> Value:
    rows = opset.reshape(from_zero(indices, count), shape=(product(indices.shape), 1))
    grad = widened(opset.reshape(grad, shape=(rows.shape[0], out.shape[1])))
    if by_frequency:
        ones, none = filled(rows.shape, 1, grad.dtype), filled((count, 1), 0, grad.dtype)
        grad = grad / gather_elements(
            scatter(none, rows, ones, axis=0, combine="add"), rows, axis=0
        )
    if padding != -1:
        grad = opset.where(opset.equal(rows, tensor(padding, i64)), tensor(0, grad.dtype), grad)
    return scatter(filled(out.shape, 0, grad.dtype), rows, grad, axis=0, combine="add")


def _column(x: Value) -> Value:
    return opset.unsqueeze(x, [1])


def _leading(x: Value, count: Size) -> Value:
    return opset.narrow(x, axis=0, start=0, count=count)


def _bag_of_each(offsets: Value, count: Size) -> Value:
    none, ones = filled((count + 1,), 0, i64), filled(offsets.shape, 1, i64)
    starts = scatter(none, from_zero(offsets, count + 1), ones, axis=0, combine="add")
    return cumulative(_leading(starts, count), axis=0, combine="add") - 1


def _counted_in(indices: Value, offsets: Value, bags: Size, padding: int) -> Value:
    """Each index's bag. Padding, and what follows the last offset, go to one more bag."""
    is_padding = opset.equal(tensor(indices, i64), padding)
    return opset.where(is_padding, tensor(bags, i64), _bag_of_each(offsets, indices.shape[0]))


def _first_largest(rows: Value, largest: Value, bag: Value, indices: Value) -> Value:
    """For each bag and feature, the index that gave it. That is 0 in an empty bag."""
    last = tensor(rows.shape[0], i64)
    is_less = opset.less(rows, opset.gather(largest, bag, axis=0))
    places = opset.where(is_less, last, positions(rows.shape, 0))
    first = scatter(filled(largest.shape, last, i64), _column(bag), places, axis=0, combine="min")
    return opset.gather(padded(indices, 0, 0, 1), first, axis=0)


@translates("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    out: Out,
    weight: Value,
    indices: Value,
    offsets: Value,
    by_frequency: bool = False,
    mode: int = _Mode.SUM,
    sparse: bool = False,
    factors: Value | None = None,
    has_last_offset: bool = False,
    padding: int = -1,
) -> list[Value | None]:
    """The bags and, for the gradient, each index's bag, their sizes, and where their maxima are."""
    (count,), (bags, width) = indices.shape, out.shape
    rows = widened(embedding(out, weight, indices))
    rows = rows * tensor(_column(factors), rows.dtype) if factors else rows
    ensure_all(opset.equal(_leading(offsets, 1), 0), "embedding_bag: the first offset is not 0")
    pairs = (opset.narrow(offsets, axis=0, start=i, count=offsets.shape[0] - 1) for i in (0, 1))
    ensure_all(opset.less_equal(*pairs), "embedding_bag: an offset is under the one before it")
    bag, is_max = _counted_in(indices, offsets, bags, padding), mode == _Mode.MAX
    sizes = scatter(
        filled((bags + 1,), 0, i64), bag, filled((count,), 1, i64), axis=0, combine="add"
    )
    start = filled((bags + 1, width), lowest(rows.dtype) if is_max else 0, rows.dtype)
    totals = scatter(start, _column(bag), rows, axis=0, combine="max" if is_max else "add")
    size = tensor(_column(sizes), rows.dtype)
    result = opset.where(
        opset.equal(size, 0), size, totals / size if mode == _Mode.MEAN else totals
    )
    if "forward_only" in str(out.node.target):
        return [_leading(result, bags), None, None, None]
    largest = (
        _leading(_first_largest(rows, totals, bag, indices), bags) if is_max else tensor(0, i64)
    )
    return [_leading(result, bags), _bag_of_each(offsets, count), _leading(sizes, bags), largest]


def _for_each_index(grad: Value, indices: Value, offsets: Value, padding: int) -> Value:
    """The gradient of each index's bag, or zeros if it is in none."""
    bag = _counted_in(indices, offsets, grad.shape[0], padding)
    return opset.gather(padded(grad, 0, 0, 1), bag, axis=0)


@translates("_embedding_bag_backward")
def embedding_bag_backward(
    out: Out,
    grad: Value,
    indices: Value,
    offsets: Value,
    _: Value,
    sizes: Value,
    largest: Value,
    count: Size,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    factors: Value | None,
    padding: int = -1,
) -> Value:
    need(not by_frequency, "eager's scale_grad_by_freq does not follow its definition")
    grad = widened(grad)
    size = tensor(_column(sizes), grad.dtype)
    if mode == _Mode.MAX:
        grad, none = opset.where(opset.equal(size, 0), size, grad), filled(out.shape, 0, grad.dtype)
        return scatter(none, largest, grad, axis=0, combine="add")
    rows = _for_each_index(grad / size if mode == _Mode.MEAN else grad, indices, offsets, padding)
    rows = rows * tensor(_column(factors), rows.dtype) if factors else rows
    return embedding_backward(out, rows, indices, count, padding, False)


@translates("_embedding_bag_per_sample_weights_backward")
def factors_backward(
    out: Out,
    grad: Value,
    weight: Value,
    indices: Value,
    offsets: Value,
    _: Value,
    mode: int,
    padding: int = -1,
) -> Value:
    rows = widened(embedding(out, weight, indices))
    totals = opset.reduce_sum(
        rows * _for_each_index(widened(grad), indices, offsets, padding), axes=(1,)
    )
    is_padding = opset.equal(tensor(_column(indices), i64), padding)
    return opset.where(is_padding, tensor(0, totals.dtype), totals)
