"""Where sliding windows lie: strides, dilations and padding, as frameworks spell them."""

from collections.abc import Sequence
from typing import Any, Literal

from opweld.ir import Shape, Size, Value, check
from opweld.ir.sizes import at_most, ceil_div, greatest, least

# The attributes "strides", "dilations", "before" and "after" of a windowed operation.
Geometry = dict[str, Any]
PerAxis = int | Sequence[Size]  # one number stands for every axis
# The widths before and after, or a rule. An odd width's larger half is the upper or the lower one.
Padding = tuple[PerAxis, PerAxis] | Literal["same_upper", "same_lower"]


def per_axis(values: PerAxis, axes: int) -> Shape:
    return (values,) * axes if isinstance(values, int) else tuple(values)


def reach_of(taps: Size, dilation: Size) -> Size:
    return (taps - 1) * dilation + 1


def _padding_for_same(size: Size, reach: Size, stride: Size) -> Size:
    """The sum of both sides' padding that gives a window for each stride, whole or not."""
    return greatest((ceil_div(size, stride) - 1) * stride + reach - size, 0)


def _padding_for_ceil(size: Size, reach: Size, stride: Size, before: Size, after: Size) -> Size:
    """The `after` that admits a last, overhanging window, unless it would start in the padding."""
    last = least(ceil_div(before + size + after - reach, stride), (before + size - 1) // stride)
    return greatest(last * stride + reach - size - before, 0)


def window_geometry(
    x: Value,
    window: Shape,
    strides: PerAxis = 1,
    dilations: PerAxis = 1,
    padding: Padding = (0, 0),
    *,
    ceil: bool = False,
) -> Geometry:
    """For windows over [batch, channels, *space]. `ceil` becomes more padding at the end."""
    axes, space = x.rank - 2, x.shape[2:]
    given = (strides, dilations, *((0, 0) if isinstance(padding, str) else padding))
    strides, dilations, before, after = (per_axis(each, axes) for each in given)
    lengths = set(map(len, (window, strides, dilations, before, after)))
    check(lengths == {axes}, f"its attributes do not fit an input of rank {x.rank}")
    check(all(at_most(1, n) for n in strides + dilations), "strides and dilations must be positive")
    reaches = map(reach_of, window, dilations)
    if isinstance(padding, str):
        totals = list(map(_padding_for_same, space, reaches, strides))
        before = tuple((total + (padding == "same_lower")) // 2 for total in totals)
        after = tuple(total - low for total, low in zip(totals, before, strict=True))
    elif ceil:
        after = tuple(map(_padding_for_ceil, space, reaches, strides, before, after))
    return {"strides": strides, "dilations": dilations, "before": before, "after": after}


def spans(counts: Shape, window: Shape, geometry: Geometry) -> Shape:
    """The length that so many windows cover on each axis, with its padding."""
    axes = zip(counts, window, geometry["strides"], geometry["dilations"], strict=True)
    return tuple((count - 1) * stride + reach_of(taps, gap) for count, taps, stride, gap in axes)


def ending_at(space: Sequence[Size], counts: Shape, window: Shape, geometry: Geometry) -> Geometry:
    """With the `after` by which so many windows overhang `space`. It is negative if they end early.

    A transposed convolution of an input of `counts` then gives `space`.
    """
    axes = zip(spans(counts, window, geometry), geometry["before"], space, strict=True)
    return geometry | {"after": tuple(span - low - size for span, low, size in axes)}
