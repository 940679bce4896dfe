"""Winograd's convolution, which gives a patch of outputs from far fewer products.

Along each axis, the patch's inputs and the taps are both evaluated as polynomials at a few points.
The values are multiplied, and the outputs are interpolated from the products.
"""

import math
from functools import reduce

import numpy as np

from opweld.dtypes import Array, f32, f64
from opweld.ir import Shape, Trait, Value, check
from opweld.ir.composite import composite_with
from opweld.ir.sizes import product
from opweld.opset.elementwise import as_dtype
from opweld.opset.packed import packed_conv
from opweld.opset.sources import literal
from opweld.opset.views import moved_axis, reshape
from opweld.opset.windows import Ints

# By their number. Each stands for itself and its negative; 0 and infinity are the others. These
# round least. An axis with one tap has one point, and no transform.
POINTS = {4: (1.0,), 6: (0.625, 1.5), 8: (0.5, 1.0, 2.0)}


def finite_points(count: int) -> list[float]:
    return [0.0, *(sign * point for point in POINTS[count] for sign in (1, -1))]


def filter_transform(count: int, taps: int) -> Array:
    """[count, taps]. It takes the interpolation's denominators, which leaves the rest cheap."""
    if count == taps == 1:
        return np.ones((1, 1))
    check(count in POINTS and taps < count, f"there is no transform of {taps} taps to {count}")
    points = finite_points(count)
    rows = [p ** np.arange(taps) / np.prod([p - q for q in points if q != p]) for p in points]
    return np.array([*rows, np.eye(taps)[-1]])


def _in_every_axis(points: Ints, window: Ints) -> Array:
    check(len(points) == len(window) > 0, "needs a number of points for each axis")
    return reduce(np.kron, map(filter_transform, points, window))


def _mixed(matrix: Array, x: Value) -> Value:
    flat = reshape(as_dtype(x, f64), shape=(matrix.shape[1], product(x.shape[1:])))
    return reshape(as_dtype(literal(matrix, f64) @ flat, f32), shape=(len(matrix), *x.shape[1:]))


@composite_with(Trait.INTERNAL)
def winograd_filters(panels: Value, *, points: Ints, window: Ints) -> Value:
    """Packed filters as [points, panels, channels, width]."""
    matrix, taps, (_, count, depth, width) = (
        _in_every_axis(points, window),
        math.prod(window),
        panels.shape,
    )
    by_tap = moved_axis(reshape(panels, shape=(count, taps, depth // taps, width)), 1, 0)
    return _mixed(matrix, by_tap)


@composite_with(Trait.INTERNAL)
def winograd_conv(
    x: Value,
    transformed: Value,
    *,
    points: Ints,
    window: Ints,
    outputs: int,
    dilations: Ints,
    before: Shape,
    after: Shape,
) -> Value:
    """`conv` with `winograd_filters`."""
    _, count, channels, width = transformed.shape
    by_tap = _mixed(np.linalg.pinv(_in_every_axis(points, window)), transformed)
    panels = reshape(
        moved_axis(by_tap, 0, 1), shape=(1, count, math.prod(window) * channels, width)
    )
    return packed_conv(
        x,
        panels,
        filters=(outputs, channels, *window),
        strides=(1,) * len(window),
        dilations=dilations,
        before=before,
        after=after,
        groups=1,
    )
