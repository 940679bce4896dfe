"""Sampling a tensor where it lies."""

from opweld.dtypes import i64
from opweld.ir import Shape, Value
from opweld.ir.sizes import estimate
from opweld.opset import less, literal, reshape, tensor_of, where
from opweld.opset.elementwise import clipped
from opweld.opset.indexing import filled
from opweld.opset.taps import sample_taps
from opweld.opset.views import moved_axis
from opweld.rewrite import need, rule
from opweld.rewrite.rules import rules_in


@rule(
    lambda x, images, rows, columns, down, across, *, shape: sample_taps(
        reshape(x, shape=shape), images, rows, columns, down, across
    )
)
def sample_heads_in_place(
    x: Value,
    images: Value,
    rows: Value,
    columns: Value,
    down: Value,
    across: Value,
    *,
    shape: Shape,
) -> Value:
    """Deformable attention merges its heads into the batch, which would take a copy.

    They become one more axis to sample instead, with a single tap.
    """
    need(x.rank > 0 and x.shape[0] != 1, "there is no batch to merge into")
    heads = estimate(shape[0]) // max(estimate(x.shape[0]), 1)
    need(heads > 1 and shape[0] == x.shape[0] * heads, "the reshape does not merge heads")
    merged = clipped(images, 0, tensor_of(shape[0] - 1))
    image = merged / heads
    head = reshape(merged - image * heads, shape=(*(1,) * (rows.rank - images.rank), *images.shape))
    return sample_taps(
        moved_axis(reshape(x, shape=(x.shape[0], heads, *shape[1:])), 1, 2),
        where(less(images, 0), literal(-1, i64), image),
        *(head, rows, columns),
        *(filled(head.shape, 1, down.dtype), down, across),
    )


RULES = rules_in(globals())
