"""Convolution as a matrix product: a row for each output position, gathered a strip at a time."""

from typing import Any

from opweld.dsl.control import loop, vectors
from opweld.dsl.function import target
from opweld.dsl.functions import add_pair_products
from opweld.dsl.layout import Layout, Run, merge_axes
from opweld.dsl.memory import Ptr
from opweld.dsl.values import Val, ceil_div, clamp, fma, maximum, minimum, val, where
from opweld.dsl.view import Point, View, unravel
from opweld.dtypes import FLOATS, i16, i32
from opweld.ir import Shape
from opweld.ir.sizes import greatest, product
from opweld.kernels.formats import Format
from opweld.kernels.group import Formula
from opweld.kernels.matmul import PANELS, in_pairs, strips_of
from opweld.kernels.nest import count_of
from opweld.kernels.product import Extents, Left, Strip, blocked_product
from opweld.kernels.registry import Form, Takes, kernel
from opweld.kernels.tile import AddProduct, Rows
from opweld.opset import packed
from opweld.opset.windows import Ints


def _fill(destination: Ptr, source: Ptr, begin: Val, low: Val, high: Val, end: Val) -> None:
    """Elements `begin` to `end`: those from `low` to `high` are the source's, the rest zeros.

    Each part may overrun by less than a vector, which the next part overwrites.
    """
    lanes = target().tiling.lanes(source.dtype)
    zeros = val(0, destination.dtype, lanes)
    with loop(begin, low, lanes) as k:
        (destination + k).store(zeros)
    to, origin = destination + low, source + low
    vectors(high - low, lanes, lambda k, count: (to + k).store((origin + k).load(lanes, count)))
    with loop(high, end, lanes) as k:
        (destination + k).store(zeros)


def _windows(
    x: View,
    result: Shape,
    filters: Shape,
    strides: Ints,
    dilations: Ints,
    before: Shape,
    groups: int,
) -> Left:
    """Strips whose rows are the windows of channels-last `x`, in the order [*taps, channels]."""
    _, channels, *window = filters
    last = x.rank - 1
    positions = [Run(axis, size) for axis, size in enumerate(result) if axis != 1]
    # The window's last axis and the channels are one stretch of memory, unless there are gaps.
    joined = window[-1] if groups == 1 and dilations[-1] == 1 else 1
    taps = [Run(i + 2, size) for i, size in enumerate([*window[:-1], window[-1] // joined])]
    stretch = greatest(channels * joined, 1)

    def gather(part: Strip, spare: Rows) -> Rows:
        stop = part.start + part.depth
        with loop(part.rows) as i:
            position = Point(unravel(part.row + i, positions))
            with loop(part.start // stretch, ceil_div(stop, stretch)) as which:
                tap, offset = Point(unravel(which, taps)), which * stretch
                at = {
                    axis: position[axis] * stride + tap[axis] * dilation - padding
                    for (axis, _), stride, dilation, padding in zip(
                        taps, strides, dilations, before, strict=True
                    )
                }
                present = (x.shape[last] - at[last]) * channels
                for axis in range(2, last):
                    present = where((at[axis] >= 0) & (at[axis] < x.shape[axis]), present, 0)
                begin, end = maximum(part.start - offset, 0), minimum(stop - offset, stretch)
                low = clamp(-at[last] * channels, begin, end)
                source = x.pointer({0: position[0], 1: part.batch * channels, **at})
                destination = spare.row(i) + (offset - part.start)
                _fill(destination, source, begin, low, clamp(present, low, end), end)
        return spare

    return gather


@kernel(
    packed.packed_conv,
    Form.ANCHOR,
    dtypes=FLOATS,
    inputs=[Takes(Format.NHWC), PANELS],
    output=Takes(Format.NHWC),
)
def conv(
    out: Formula,
    x: View,
    panels: View,
    add_product: AddProduct = fma,
    *,
    filters: Shape,
    strides: Ints,
    dilations: Ints,
    before: Shape,
    after: Shape,
    groups: int,
) -> None:
    x = View(x.origin, Layout.dense(x.shape, Format.NHWC.order(x.rank)))
    row_axes = [0, *range(2, x.rank)]
    if groups == 1 and {*filters[2:], *strides} == {1} and {*before, *after} == {0}:
        left = strips_of(x, [], row_axes, 1)
    else:
        left = _windows(x, out.shape, filters, strides, dilations, before, groups)
    rows, outputs = merge_axes(out.shape, row_axes, out.layouts), filters[0] // groups
    blocked_product(
        out,
        Extents(groups, count_of(rows), product(filters[1:]), outputs),
        panels,
        left,
        lambda group: panels.pointer({0: group}),
        lambda group, row: Point(unravel(row, rows) | {1: group * outputs}, 1),
        add_product,
    )


@kernel(
    packed.paired_conv,
    Form.ANCHOR,
    dtypes=[i32],
    inputs=[Takes(Format.NHWC, dtype=i16), PANELS],
    output=Takes(Format.NHWC),
)
def paired_conv(out: Formula, x: View, panels: View, **attributes: Any) -> None:
    conv(out, in_pairs(x, Format.NHWC), panels, add_pair_products, **attributes)
