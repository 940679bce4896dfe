"""Operators on boxes."""

from collections.abc import Sequence

from opweld import opset
from opweld.dtypes import DType, f32, i64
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
from opweld.opset.loops import Values, scan
from opweld.opset.resampling import Filter, Taps, sampled, tables_of
from opweld.opset.taps import corner_terms, weight_type
from opweld.opset.views import flattened, moved_axis, pick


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


def _along(rois: Value, column: int) -> Value:
    """A number for each box, in a shape that broadcasts to [boxes, rows, columns]."""
    return opset.unsqueeze(pick(rois, 1, column), [1, 2])


def _bins(parts: Size, axis: int, dtype: DType) -> Value:
    return as_dtype(positions((1, parts, parts), 1 + axis), dtype)


def _steps(counts: Value | int, dtype: DType) -> Value:
    """Along a new first axis, as many as the bin that takes the most."""
    if isinstance(counts, Value):
        most = opset.reduce_max(flattened(as_dtype(counts, i64)), axes=(0,))
        size = opset.size_of(reshape(maximum(most, 0), shape=()), signed=False)
    else:
        size = counts
    return as_dtype(positions((size, 1, 1, 1), 0), dtype)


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
    """A bin's average is a separable filter, whose taps are those of all its samples."""
    check(
        x.rank == 4 and rois.rank == 2 and mode in ("avg", "max"), "needs images, boxes and a mode"
    )
    centred = (coordinate_transformation_mode or "half_pixel" * (node.opset >= 16)) == "half_pixel"
    dtype, bins = x.dtype.computed, (output_height, output_width)
    boxes = as_dtype(rois, dtype) * spatial_scale - 0.5 * centred
    images = reshape(
        checked_index(images, size=x.shape[0], wrap=False), shape=(rois.shape[0], 1, 1)
    )

    def taps_of(boxes: Value, axis: int) -> Taps:
        start, end, size = _along(boxes, 1 - axis), _along(boxes, 3 - axis), x.shape[2 + axis]
        extent = (end - start if centred else maximum(end - start, 1)) / bins[axis]
        count = literal(sampling_ratio, dtype) if sampling_ratio else opset.ceil(opset.relu(extent))
        step = _steps(sampling_ratio or count, dtype)
        position = start + _bins(bins[axis], axis, dtype) * extent + (step + 0.5) * extent / count
        counts = opset.logical_and(
            is_within(position, -1, tensor_of(size, dtype)), less(step, count)
        )
        places, weights = Filter("linear").taps(clipped(position, 0, tensor_of(size - 1, dtype)))
        assert weights is not None
        shape = (2 * step.shape[0], *position.shape[1:])
        places = where(counts, places, literal(-1, dtype))
        weights = weights / count if mode == "avg" else weights
        return reshape(places, shape=shape), reshape(weights, shape=shape)

    def largest_terms(trip: Value) -> tuple[Values, Values]:
        """One box at a time, since each term is stored."""
        box, image = (opset.unsqueeze(gather(each, trip, axis=0), [0]) for each in (boxes, images))
        tables = tables_of(x.shape[2:], [taps_of(box, axis) for axis in (0, 1)], weight_type(x))
        terms = corner_terms(x, image, *tables)
        largest = reshape(opset.reduce_max(terms, axes=(0, 1)), shape=(*bins, x.shape[1]))
        is_empty = opset.equal(tensor_of(terms.shape[0] * terms.shape[1]), 0)
        return [], [as_dtype(where(is_empty, literal(0, largest.dtype), largest), x.dtype)]

    if mode == "avg":
        return moved_axis(sampled(x, images, [taps_of(boxes, axis) for axis in (0, 1)]), -1, 1)
    return moved_axis(scan(rois.shape[0], [], largest_terms)[1][0], -1, 1)


@translates("MaxRoiPool")
def max_roi_pool(
    x: Value, rois: Value, *, pooled_shape: Sequence[int], spatial_scale: float = 1
) -> Value:
    check(x.rank == 4 and rois.rank == len(pooled_shape) == 2, "needs images, boxes and two sizes")
    rois = as_dtype(rois, f32)
    boxes, taps = libm.trunc(rois * spatial_scale + libm.copysign(0.5, rois)), []
    for axis, (parts, size) in enumerate(zip(pooled_shape, x.shape[2:], strict=True)):
        start, end = _along(boxes, 2 - axis), _along(boxes, 4 - axis)
        which, extent = _bins(parts, axis, f32), maximum(end - start + 1, 1) / parts
        low, high = (
            clipped(start + edge, 0, tensor_of(size, f32))
            for edge in (opset.floor(which * extent), opset.ceil((which + 1) * extent))
        )
        places = low + _steps(high - low, f32)
        taps.append((where(less(places, high), places, literal(-1, f32)), None))
    images = checked_index(as_dtype(_along(rois, 0), i64), size=x.shape[0], wrap=False)
    return moved_axis(sampled(x, images, taps), -1, 1)
