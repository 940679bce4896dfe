"""Non-maximum suppression."""

from typing import Any

import numpy as np

from opweld.dtypes import FLOATS, Array, DType, i64
from opweld.ir import Size, TensorType, Value, check, primitive
from opweld.ir.requirements import require, require_at_most, require_equal
from opweld.opset.elementwise import as_dtype, common_dtype, less_equal
from opweld.opset.ordering import stable_order
from opweld.opset.reductions import reduce_sum
from opweld.opset.sources import literal, size_of
from opweld.opset.views import narrow, pick, reshape


def _greedy(low: Array, high: Array, ranked: Array, overlap: Array, most: int) -> list[int]:
    def area(low: Array, high: Array) -> Any:
        return np.maximum(high - low, 0).prod(-1)

    kept: list[int] = []
    while len(ranked) and len(kept) < most:
        best, ranked = ranked[0], ranked[1:]
        kept.append(best)
        shared = area(np.maximum(low[best], low[ranked]), np.minimum(high[best], high[ranked]))
        union = area(low[best], high[best]) + area(low[ranked], high[ranked]) - shared
        ranked = ranked[~(shared / union > overlap)]
    return kept


def _unsuppressed_boxes(
    boxes: Array, scores: Array, overlap: Array, *least_score: Array, most: int, centred: bool
) -> Array:
    a, b = np.split(boxes.astype(DType.of(boxes.dtype).computed.numpy), 2, -1)
    low, high = (a - b / 2, a + b / 2) if centred else (np.minimum(a, b), np.maximum(a, b))
    rows: list[tuple[int, ...]] = []
    for line in np.ndindex(scores.shape[:2]):
        ranked = stable_order(scores[line], axis=0, descending=True)
        for least in least_score:
            ranked = ranked[scores[line][ranked] > least]
        rows += [(*line, i) for i in _greedy(low[line[0]], high[line[0]], ranked, overlap, most)]
    missing = scores.shape[0] * scores.shape[1] * most - len(rows)
    return np.array(rows + [(-1, -1, -1)] * missing, np.int64).reshape(-1, 3)


@primitive(_unsuppressed_boxes)
def unsuppressed_boxes(
    boxes: Value, scores: Value, overlap: Value, *least_score: Value, most: Size, centred: bool
) -> TensorType:
    """Rows of image, class and box, best first in each class, and then rows of -1.

    A class keeps up to `most` boxes that score above `least_score`, no two of which have an
    intersection over union above `overlap`. `scores` is [images, classes, boxes]. A box is two
    opposite corners, or if `centred`, a centre and a size.
    """
    common_dtype(boxes, scores, overlap, *least_score, among=FLOATS)
    check(boxes.rank == scores.rank == 3, "the boxes and the scores must have rank 3")
    check(len(least_score) <= 1, "takes at most one least score")
    check(not any(limit.rank for limit in (overlap, *least_score)), "the limits must be scalars")
    images, classes, count = scores.shape
    for sizes in zip(boxes.shape, (images, count, 4), strict=True):
        require_equal(*sizes, "the boxes have a size of {}, not {}")
    require(most, "the count {} is negative", most)
    require_at_most(most, count, "cannot keep {} of {} boxes")
    return TensorType(i64, (images * classes * most, 3))


def non_max_suppression(*operands: Value, most: Size, centred: bool) -> Value:
    """`unsuppressed_boxes` without its rows of -1. The number of rows is a fresh symbol."""
    rows = unsuppressed_boxes(*operands, most=most, centred=centred)
    is_real = less_equal(literal(0, i64), pick(rows, 1, 0))
    count = reshape(reduce_sum(as_dtype(is_real, i64), axes=(0,)), shape=())
    return narrow(rows, axis=0, start=0, count=size_of(count, signed=False))
