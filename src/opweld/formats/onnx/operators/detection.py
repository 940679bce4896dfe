"""Operators on boxes."""

import math
from collections.abc import Callable, Sequence

from opweld import opset
from opweld.dtypes import f32, i64
from opweld.formats.common.size_operands import scalar, size_in
from opweld.formats.onnx.table import Node, translates
from opweld.ir import Size, Value, check
from opweld.ir.sizes import clamp
from opweld.opset import (
    as_dtype,
    gather,
    less,
    libm,
    literal,
    maximum,
    reshape,
    tensor_of,
    where,
)
from opweld.opset.boxes import non_max_suppression
from opweld.opset.elementwise import clipped, is_within
from opweld.opset.indexing import checked_index, positions
from opweld.opset.loops import scan
from opweld.opset.resampling import Filter, corner_terms, sampled
from opweld.opset.views import moved_axis, pick


@translates("NonMaxSuppression")
def suppress(
    boxes: Value,
    scores: Value,
    most: Value | None = None,
    overlap: Value | None = None,
    least_score: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    check(scores.rank == 3, f"the scores have rank {scores.rank}, not 3")
    batch, _, count = scores.shape
    return non_max_suppression(
        reshape(boxes, shape=(batch, count, 4)),
        scores,
        scalar(overlap) if overlap else literal(0, boxes.dtype),
        *([scalar(least_score)] if least_score else []),
        most=clamp(size_in(most), 0, count) if most else 0,
        centred=bool(center_point_box),
    )


def _stacked(count: Size, shape: Sequence[Size], one_box: Callable[[Value], Value]) -> Value:
    """One box at a time, since each takes its own number of samples."""
    return scan(count, [], lambda trip: ([], [reshape(one_box(trip), shape=tuple(shape))]))[1][0]


@translates("RoiAlign")
def roi_align(
    x: Value,
    rois: Value,
    images: Value,
    *,
    mode: str = "avg",
    coordinate_transformation_mode: str = "",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1,
    node: Node,
) -> Value:
    check(
        x.rank == 4 and rois.rank == 2 and mode in ("avg", "max"), "needs images, boxes and a mode"
    )
    centred = (coordinate_transformation_mode or "half_pixel" * (node.opset >= 16)) == "half_pixel"
    dtype, bins = x.dtype.computed, (output_height, output_width)
    wide = as_dtype(x, dtype)

    def one_box(trip: Value) -> Value:
        box = as_dtype(gather(rois, trip, axis=0), dtype) * spatial_scale - 0.5 * centred
        taps, counts, near = [], [], []
        for axis, (parts, size) in enumerate(zip(bins, x.shape[2:], strict=True)):
            start, end = pick(box, 0, 1 - axis), pick(box, 0, 3 - axis)
            extent = (end - start if centred else maximum(end - start, 1)) / parts
            counts.append(
                sampling_ratio
                or opset.size_of(as_dtype(opset.ceil(opset.relu(extent)), i64), signed=False)
            )
            shape = (*(1, 1) * axis, parts, counts[-1], *(1, 1) * (1 - axis))
            which, within = (as_dtype(positions(shape, 2 * axis + i), dtype) for i in (0, 1))
            position = (
                start + which * extent + (within + 0.5) * extent / tensor_of(counts[-1], dtype)
            )
            near.append(is_within(position, -1, tensor_of(size, dtype)))
            taps.append(Filter("linear").taps(clipped(position, 0, tensor_of(size - 1, dtype))))
        image = checked_index(gather(images, trip, axis=0), size=x.shape[0], wrap=False)
        if mode == "avg":
            samples = sampled(wide, image, taps)
        else:
            terms = corner_terms(wide, image, taps)
            samples = opset.squeeze(opset.reduce_max(terms, axes=(0, 1)), [0, 1])
        samples = where(opset.unsqueeze(opset.logical_and(*near), [-1]), samples, literal(0, dtype))
        total = tensor_of(counts[0] * counts[1], dtype)
        if mode == "avg":
            return opset.reduce_sum(samples, axes=(1, 3)) / maximum(total, 1)
        return where(less(0, total), opset.reduce_max(samples, axes=(1, 3)), total)

    return as_dtype(
        moved_axis(_stacked(rois.shape[0], (*bins, x.shape[1]), one_box), -1, 1), x.dtype
    )


@translates("MaxRoiPool")
def max_roi_pool(
    x: Value, rois: Value, *, pooled_shape: Sequence[int], spatial_scale: float = 1
) -> Value:
    check(x.rank == 4 and rois.rank == len(pooled_shape) == 2, "needs images, boxes and two sizes")

    def one_box(trip: Value) -> Value:
        row = as_dtype(gather(rois, trip, axis=0), f32)
        box = libm.trunc(row * spatial_scale + libm.copysign(0.5, row))
        y = gather(
            x, checked_index(as_dtype(pick(row, 0, 0), i64), size=x.shape[0], wrap=False), axis=0
        )
        filled_bins = []
        for axis, parts in enumerate(pooled_shape, 1):
            start, end = pick(box, 0, 3 - axis), pick(box, 0, 5 - axis)
            extent, size = maximum(end - start + 1, 1) / parts, x.shape[axis + 1]
            which, place = (
                as_dtype(positions((parts, size, *(1,) * (2 - axis)), i), f32) for i in (0, 1)
            )
            inside = is_within(
                place - start, opset.floor(which * extent), opset.ceil((which + 1) * extent) - 1
            )
            spread = where(inside, opset.unsqueeze(y, [axis]), literal(-math.inf, x.dtype))
            y = opset.squeeze(opset.reduce_max(spread, axes=(axis + 1,)), [axis + 1])
            filled_bins.append(
                opset.squeeze(opset.reduce_max(as_dtype(inside, i64), axes=(1,)), [1])
            )
        return where(less(0, opset.mul(*filled_bins)), y, literal(0, x.dtype))

    return _stacked(rois.shape[0], (x.shape[1], *pooled_shape), one_box)
