"""Separable filters that are given as tables. Resizing and sampling come down to them."""

from opweld.dtypes import DType, f32, f64, i64
from opweld.ir import Value, check, composite
from opweld.ir.requirements import require_equal
from opweld.ir.sizes import greatest
from opweld.opset import elementwise as e
from opweld.opset.indexing import gather
from opweld.opset.libm import round_even
from opweld.opset.reductions import reduce_sum
from opweld.opset.sources import literal, tensor_of
from opweld.opset.views import provided, reshape, squeeze, unsqueeze


def weight_type(x: Value) -> DType:
    """The dtype that its elements are mixed in."""
    return f64 if x.dtype is f64 else f32


def as_dtype_of(y: Value, x: Value) -> Value:
    return e.as_dtype(y if x.dtype.is_float or y.dtype is x.dtype else round_even(y), x.dtype)


@composite
def gather_taps(x: Value, *tables: Value, axes: tuple[int, ...]) -> Value:
    """Along each of one or two axes, the weighted sum of the elements at some indices.

    `tables` are the indices for each axis and then the weights for each, all [taps, new size].
    A negative index adds nothing, and one past the end stands for the last. With no weights there
    is one tap, whose element is copied, and a negative index stands for the first.
    """
    check(len(axes) in (1, 2) and len(tables) in (len(axes), 2 * len(axes)), "needs 1 or 2 axes")
    check(all(table.rank == 2 for table in tables), "the tables must have rank 2")
    indices, weights = tables[: len(axes)], tables[len(axes) :]
    check(all(each.dtype is i64 for each in indices), "the indices must be i64")
    check(all(each.dtype is weight_type(x) for each in weights), "the weights have the wrong dtype")
    y = e.as_dtype(x, weight_type(x)) if weights else x
    for i, (axis, index) in enumerate(zip(axes, indices, strict=True)):
        size, (taps, count) = x.shape[axis], index.shape
        y = provided(y, margin=greatest(size - 1, -count), otherwise="an empty axis has no samples")
        y = gather(y, e.clipped(index, 0, tensor_of(size - 1)), axis=axis)
        if weights:
            for sizes in zip(weights[i].shape, index.shape, strict=True):
                require_equal(*sizes, "there are {} weights for {} indices")
            rest = range(2, 1 + x.rank - axis)
            terms = y * unsqueeze(reshape(weights[i], shape=index.shape), rest)
            terms = e.where(unsqueeze(e.less(index, 0), rest), literal(0, y.dtype), terms)
            y = reduce_sum(terms, axes=(axis,))
        else:
            check(taps == 1, "several taps need weights")
        y = squeeze(y, [axis])
    return as_dtype_of(y, x)
