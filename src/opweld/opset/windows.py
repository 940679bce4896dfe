"""Sliding windows over [batch, channels, *space] tensors: convolution and pooling.

`before` and `after` are the padding of each spatial axis.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from opweld.dtypes import FLOATS, NUMBERS, Array, DType, i64
from opweld.ir import Shape, Size, TensorType, Value, check, composite, primitive
from opweld.ir.requirements import require, require_at_most, require_equal
from opweld.ir.sizes import ceil_div, greatest, least, product
from opweld.limits import FARTHEST_STEP
from opweld.opset.elementwise import as_dtype, common_dtype, less, minimum, where
from opweld.opset.geometry import reach_of, spans, window_geometry
from opweld.opset.indexing import concat, gather, pad, padded, positions
from opweld.opset.reductions import lowest, reduce_max, reduce_sum
from opweld.opset.sources import literal, tensor_of
from opweld.opset.views import (
    broadcast_to,
    moved_axis,
    narrow,
    reshape,
    squeeze,
    transpose,
    unsqueeze,
    with_size,
)

Ints = tuple[int, ...]


def _slide(
    x: Value, window: Shape, strides: Ints, dilations: Ints, before: Shape, after: Shape
) -> Shape:
    """The number of window positions along each spatial axis."""
    space = x.shape[2:]
    check(space, f"needs a spatial axis, but the input has rank {x.rank}")
    per_axis = (window, strides, dilations, before, after)
    check(
        all(len(v) == len(space) for v in per_axis), f"needs {len(space)} spatial axes throughout"
    )
    check(min(*strides, *dilations) > 0, "strides and dilations must be positive")
    steps = (n for each in per_axis[1:] for n in each if isinstance(n, int))
    check(max(steps) <= FARTHEST_STEP, "a stride, dilation or padding is over the limit of 2^32")
    positions = []
    for size, taps, stride, dilation, low, high in zip(space, *per_axis, strict=True):
        require(taps - 1, "the window is empty")
        for width in (low, high):
            require(width, "the padding {} is negative", width)
        reach, whole = reach_of(taps, dilation), low + size + high
        require_at_most(reach, whole, "a window of {} does not fit a padded size of {}")
        positions.append((whole - reach) // stride + 1)
    return tuple(positions)


def _taps(
    x: Array, fill: float, window: Ints, strides: Ints, dilations: Ints, before: Ints, after: Ints
) -> Iterator[tuple[Ints, Array]]:
    """For each place in the window, the element under it at every position."""
    x = np.pad(x, [(0, 0), (0, 0), *zip(before, after, strict=True)], constant_values=fill)
    for tap in itertools.product(*map(range, window)):
        axes = zip(x.shape[2:], tap, window, strides, dilations, strict=True)
        yield tap, x[:, :, *(slice(t * d, n - (k - 1 - t) * d, s) for n, t, k, s, d in axes)]


def _conv(x: Array, w: Array, *, groups: int, **geometry: Ints) -> Any:
    filters: Any = w.reshape(groups, len(w) // groups, *w.shape[1:]).astype(np.float64)
    total: Any = 0
    for tap, under in _taps(x, 0, w.shape[2:], **geometry):
        grouped = under.reshape(len(x), groups, w.shape[1], math.prod(under.shape[2:]))
        total += (filters[..., *tap] @ grouped).reshape(len(x), len(w), *under.shape[2:])
    return total


@primitive(_conv)
def conv(
    x: Value, w: Value, *, strides: Ints, dilations: Ints, before: Shape, after: Shape, groups: int
) -> TensorType:
    """Cross-correlation with filters of shape [outputs, channels / groups, *window]."""
    space = _slide(x, w.shape[2:], strides, dilations, before, after)
    check(groups > 0, "needs at least one group")
    require_equal(x.shape[1], w.shape[1] * groups, "the input has {} channels, the filters take {}")
    outputs = w.shape[0]
    require(
        outputs // groups * groups - outputs, "{} filters do not make {} groups", outputs, groups
    )
    return TensorType(common_dtype(x, w, among=FLOATS), (x.shape[0], outputs, *space))


@composite
def conv_transpose(
    x: Value, w: Value, *, strides: Ints, dilations: Ints, before: Shape, after: Shape, groups: int
) -> Value:
    """The adjoint of `conv`, with filters [channels, outputs / groups, *window].

    `before` and `after` crop the result. A negative one extends it.
    """
    axes = x.rank - 2
    lengths = {w.rank - 2, *map(len, (strides, dilations, before, after))}
    check(axes > 0 and lengths == {axes}, "needs the same spatial axes throughout")
    check(min(groups, *strides, *dilations) > 0, "groups, strides and dilations must be positive")
    whole = spans(x.shape[2:], w.shape[2:], {"strides": strides, "dilations": dilations})
    counts = [span - low - high for span, low, high in zip(whole, before, after, strict=True)]
    for i, stride in enumerate(strides):
        if stride > 1 and (dilations[i] > 1 or not isinstance(w.shape[i + 2], int)):
            spread = padded(unsqueeze(x, [i + 3]), i + 3, 0, stride - 1)
            x = reshape(spread, shape=with_size(x.shape, i + 2, x.shape[i + 2] * stride))
            strides = (*strides[:i], 1, *strides[i + 1 :])
    starts, low, high = [], [], []
    for i, (size, stride) in enumerate(zip(x.shape[2:], strides, strict=True)):
        taps = ceil_div(w.shape[i + 2], stride)
        reach, is_ragged = (taps - 1) * dilations[i], taps * stride != w.shape[i + 2]
        low.append(greatest(reach - before[i] // stride, int(is_ragged)))
        high.append(
            greatest(ceil_div(before[i] + counts[i], stride) - size, reach + 1 - size - low[i], 0)
        )
        starts.append(before[i] - (reach - low[i]) * stride)
    y = _by_phases(x, w, strides, dilations, tuple(low), tuple(high), groups)
    for i, (start, count) in enumerate(zip(starts, counts, strict=True)):
        y = narrow(y, axis=i + 2, start=start, count=count)
    return y


def _by_phases(
    x: Value, w: Value, strides: Ints, dilations: Ints, low: Shape, high: Shape, groups: int
) -> Value:
    """Outputs a stride apart meet the same taps. So each such phase is a plain convolution: the
    phases are computed as extra channels, and then interleaved.
    """
    (channels, outputs, *window), axes, batch = w.shape, len(strides), x.shape[0]
    w = reshape(w, shape=(groups, channels // groups, outputs, *window))
    for i, stride in enumerate(strides):  # each axis becomes its taps, reversed, and its phases
        axis, taps = 3 + 2 * i, ceil_div(window[i], stride)
        w = padded(w, axis, 0, taps * stride - window[i])
        w = reshape(w, shape=(*w.shape[:axis], taps, stride, *w.shape[axis + 1 :]))
        w = narrow(w, axis=axis, start=taps - 1, count=taps, step=-1)
    ones = (1,) * axes
    space = [
        low[i] + x.shape[i + 2] + high[i] - (w.shape[3 + 2 * i] - 1) * dilations[i]
        for i in range(axes)
    ]

    def convolved(w: Value, low: Shape) -> Value:
        """[batch, groups, *phases, outputs, *space]"""
        taps, phases = w.shape[3::2], w.shape[4::2]
        shape = (batch, groups, *phases, outputs, *space)
        if 0 in taps:
            return broadcast_to(literal(0, x.dtype), shape=shape)
        w = transpose(w, perm=(0, *range(4, w.rank, 2), 2, 1, *range(3, w.rank, 2)))
        w = reshape(w, shape=(groups * product(phases) * outputs, channels // groups, *taps))
        y = conv(x, w, strides=ones, dilations=dilations, before=low, after=high, groups=groups)
        return reshape(y, shape=shape)

    def interleaved(w: Value, low: Shape, i: int) -> Value:
        """Phases with one tap fewer are convolved separately: a zero tap would spread a NaN."""
        if i == axes:
            pairs = (axis for i in range(axes) for axis in (3 + axes + i, 2 + i))
            return transpose(convolved(w, low), perm=(0, *pairs, 1, 2 + axes))
        if (full := window[i] - window[i] // strides[i] * strides[i]) == 0:
            return interleaved(w, low, i + 1)
        longer = narrow(w, axis=4 + 2 * i, start=0, count=full)
        shorter = narrow(w, axis=4 + 2 * i, start=full, count=strides[i] - full)
        shorter = narrow(shorter, axis=3 + 2 * i, start=1, count=w.shape[3 + 2 * i] - 1)
        rest = interleaved(shorter, with_size(low, i, low[i] - 1), i + 1)
        return concat(interleaved(longer, low, i + 1), rest, axis=2 + 2 * i)

    if max(strides) == 1:
        return reshape(convolved(w, low), shape=(batch, groups * outputs, *space))
    spread = (size * stride for size, stride in zip(space, strides, strict=True))
    y = reshape(interleaved(w, low, 0), shape=(batch, *spread, groups * outputs))
    return transpose(y, perm=(0, axes + 1, *range(1, axes + 1)))


def _max_pool(x: Array, **geometry: Ints) -> Any:
    return np.max([under for _, under in _taps(x, lowest(DType.of(x.dtype)), **geometry)], 0)


@primitive(_max_pool)
def max_pool(
    x: Value, *, window: Ints, strides: Ints, dilations: Ints, before: Shape, after: Shape
) -> TensorType:
    space = _slide(x, window, strides, dilations, before, after)
    return TensorType(common_dtype(x, among=NUMBERS), (*x.shape[:2], *space))


def _max_pool_indices(x: Array, **geometry: Ints) -> Any:
    space = x.shape[2:]
    places = _taps(np.arange(math.prod(space)).reshape(1, 1, *space), -1, **geometry)
    best: Any = lowest(DType.of(x.dtype))
    index: Any = -1
    for (_, under), (_, place) in zip(_taps(x, 0, **geometry), places, strict=True):
        wins = (place >= 0) & ((under > best) | (under != under) | (index < 0))
        best, index = np.where(wins, under, best), np.where(wins, place, index)
    return index


@primitive(_max_pool_indices)
def max_pool_indices(
    x: Value, *, window: Ints, strides: Ints, dilations: Ints, before: Shape, after: Shape
) -> TensorType:
    """Where in its flattened space each maximum is: the last NaN, or else the first of equals."""
    common_dtype(x, among=NUMBERS)
    return TensorType(i64, (*x.shape[:2], *_slide(x, window, strides, dilations, before, after)))


def _average_pool(x: Array, **geometry: Ints) -> Any:
    total, count = (
        sum(under for _, under in _taps(y, 0, **geometry)) for y in (x, np.ones_like(x))
    )
    return total / count


@primitive(_average_pool)
def average_pool(
    x: Value, *, window: Ints, strides: Ints, dilations: Ints, before: Shape, after: Shape
) -> TensorType:
    """Padding does not count toward the average."""
    space = _slide(x, window, strides, dilations, before, after)
    return TensorType(common_dtype(x, among=FLOATS), (*x.shape[:2], *space))


@composite
def padded_average_pool(
    x: Value,
    *,
    window: Ints,
    strides: Ints,
    dilations: Ints,
    before: Shape,
    after: Shape,
    ceil: bool = False,
) -> Value:
    """Padding counts, as zeros. With `ceil`, a last window may overhang it, which does not."""
    lengths = {x.rank - 2, *map(len, (window, strides, dilations, before, after))}
    check(len(lengths) == 1 and min(strides, default=0) > 0, "its attributes do not fit the input")
    none: Shape = (0,) * len(window)
    overhang = none
    if ceil:
        read = window_geometry(x, window, strides, dilations, (before, after), ceil=True)["after"]
        after = tuple(map(least, after, read))
        overhang = tuple(whole - counted for whole, counted in zip(read, after, strict=True))
    x = pad(x, literal(0, x.dtype), before=(0, 0, *before), after=(0, 0, *after))
    return average_pool(
        x, window=window, strides=strides, dilations=dilations, before=none, after=overhang
    )


def adaptive_windows(size: Size, count: Size, dtype: DType) -> tuple[Value, Value, Value]:
    """A row for each of `count` windows: its indices, a mask of the valid ones, and their count."""
    shape = (count, ceil_div(size, count) + 1)
    number, size_, count_ = positions(shape, 0), tensor_of(size), tensor_of(count)
    start, stop = number * size_ / count_, ((number + 1) * size_ + count_ - 1) / count_
    places = start + positions(shape, 1)
    return minimum(places, stop - 1), less(places, stop), as_dtype(stop - start, dtype)


def adaptive_average(x: Value, axis: int, count: Size) -> Value:
    """The means of `count` windows that cover an axis, and may differ in length."""
    x = moved_axis(x, axis, -1)
    places, real, counts = adaptive_windows(x.shape[-1], count, x.dtype)
    terms = where(real, gather(x, places, axis=-1), literal(0, x.dtype))
    return moved_axis(squeeze(reduce_sum(terms, axes=(-1,)) / counts, [-1]), -1, axis)


def adaptive_max(x: Value, axis: int, count: Size) -> Value:
    places, _, _ = adaptive_windows(x.shape[axis], count, x.dtype)
    windows = gather(x, places, axis=axis)
    return squeeze(reduce_max(windows, axes=(axis + 1,)), [axis + 1])
