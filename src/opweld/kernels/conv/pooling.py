"""Pooling: a loop over the window, with vectors across channels."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

from opweld import opset
from opweld.dsl.control import loop
from opweld.dsl.layout import Layout
from opweld.dsl.values import Int, Val, Var, ceil_div, maximum, minimum, val, where
from opweld.dsl.view import Point, View
from opweld.dtypes import FLOATS, NUMBERS, DType, i64
from opweld.ir import Definition, Shape
from opweld.kernels.core.formats import Format
from opweld.kernels.core.registry import Form, Takes, kernel
from opweld.opset.reductions import lowest
from opweld.opset.windows import Ints, max_pool_indices

_Kernel = Callable[..., Val]
_CHANNELS_LAST = Takes(Format.NHWC)


def _window_kernel(
    definition: Definition[...], dtypes: frozenset[DType], output: Takes = _CHANNELS_LAST
) -> Callable[[_Kernel], _Kernel]:
    def register(emit: _Kernel) -> _Kernel:
        @wraps(emit)
        def on_any_axis(point: Point, x: View, *others: View, **geometry: Any) -> Val:
            if point.axis is None or point.axis < 2:
                return emit(point, x, *others, **geometry)
            dtype = output.dtype if isinstance(output.dtype, DType) else x.dtype
            return point.lane_by_lane(dtype, lambda one: emit(one, x, *others, **geometry))

        declared = kernel(
            definition, Form.POINT, dtypes=dtypes, inputs=[_CHANNELS_LAST], output=output, cost=30
        )
        return declared(on_any_axis)

    return register


def taps_inside(corner: Val, size: Int, taps: Int, dilation: int) -> tuple[Val, Val]:
    """The range of a window's taps, along one axis, that are not padding."""
    first = ceil_div(maximum(-corner, 0), dilation)
    return first, minimum(ceil_div(maximum(size - corner, 0), dilation), taps)


@contextmanager
def _taps(
    point: Point,
    x: View,
    window: Shape,
    strides: Ints,
    dilations: Ints,
    before: Shape,
    after: Shape,
) -> Iterator[tuple[Point, dict[int, Int]]]:
    """Loop over the window's taps that are not padding. Yields the point in `x`, and the tap."""
    under: dict[int, Int] = {}
    tap: dict[int, Int] = {}
    with ExitStack() as loops:
        for i, (taps, stride, dilation) in enumerate(zip(window, strides, dilations, strict=True)):
            corner = point[i + 2] * stride - before[i]
            inside = taps_inside(corner, x.shape[i + 2], taps, dilation)
            tap[i] = position = loops.enter_context(loop(*inside))
            under[i + 2] = corner + position * dilation
        yield point.moved(under), tap


@_window_kernel(opset.max_pool, NUMBERS)
def max_pool(point: Point, x: View, **geometry: Any) -> Val:
    best = Var(val(lowest(x.dtype), x.dtype.computed, point.lanes))
    with _taps(point, x, **geometry) as (under, _):
        best.set(maximum(best, x.load(under)))
    return best.get()


@_window_kernel(max_pool_indices, NUMBERS, Takes(Format.NHWC, dtype=i64))
def max_pool_places(point: Point, x: View, **geometry: Any) -> Val:
    best = Var(val(lowest(x.dtype), x.dtype.computed, point.lanes))
    index, strides = Var(val(-1, i64, point.lanes)), Layout.dense(x.shape).strides
    with _taps(point, x, **geometry) as (under, _):
        value = x.load(under)
        wins = (value > best) | (value != value) | (index < 0)
        place = sum((under[axis] * strides[axis] for axis in range(2, x.rank)), val(0))
        best.set(where(wins, value, best))
        index.set(where(wins, place, index))
    return index.get()


@_window_kernel(opset.average_pool, FLOATS)
def average_pool(point: Point, x: View, **geometry: Any) -> Val:
    total, count = Var(val(0, x.dtype.computed, point.lanes)), Var(0)
    with _taps(point, x, **geometry) as (under, _):
        total.set(total + x.load(under))
        count.set(count + 1)
    return total / count.to(total.dtype)
