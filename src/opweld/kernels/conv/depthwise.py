"""Depthwise convolution, a few neighbouring outputs at a time, so that each load serves several."""

from functools import cache

from opweld.dsl.control import loop, vectors
from opweld.dsl.function import target
from opweld.dsl.layout import Layout, Run
from opweld.dsl.memory import Ptr
from opweld.dsl.routine import WORDS, PointerTo, Routine
from opweld.dsl.values import Int, Val, Var, fma, minimum, val, vector_of, where
from opweld.dsl.view import Point, View, unravel
from opweld.dtypes import f32, i64
from opweld.ir import Shape, sizes
from opweld.kernels.conv.pooling import taps_inside
from opweld.kernels.core.formats import Format
from opweld.kernels.core.group import Epilogue
from opweld.kernels.core.registry import Form, Takes, kernel
from opweld.kernels.core.task import scratch, scratch_of_zeros, share
from opweld.kernels.gemm.blocking import finish_row
from opweld.kernels.loops.nest import count_of
from opweld.opset import packed
from opweld.opset.windows import Ints

_OUTPUTS = 8
_IMAGES = Takes(Format.NHWC, (-1,) * 4)


def _columns(taps: int, stride: int, dilation: int) -> list[int]:
    """The input columns that the outputs read, relative to the start of the first window."""
    return sorted({i * stride + k * dilation for i in range(_OUTPUTS) for k in range(taps)})


def addresses_along(line: Ptr, columns: Val, width: Int, pitch: Int, blank: Ptr) -> Val:
    """The addresses of these pixels of a row. Padding points at `blank`, which holds zeros."""
    inside = (columns >= 0) & (columns < width)
    return where(inside, line.address + columns * (val(pitch) * line.dtype.bytes), blank.address)


@cache
def _sliding_window(taps: int, stride: int, dilation: int) -> Routine:
    """`table` has the address of each of `_columns`, for each of the window's `rows`."""
    columns = _columns(taps, stride, dilation)

    def body(table: Ptr, rows: Val, weights: Ptr, channels: Val, sums: Ptr, pitch: Val) -> None:
        lanes = target().tiling.lanes(f32)

        def some_channels(c: Val, count: Int) -> None:
            totals = [Var(val(0, f32, lanes)) for _ in range(_OUTPUTS)]
            with loop(rows) as r:
                factors = [
                    (weights + (r * taps + k) * channels + c).load(lanes, count)
                    for k in range(taps)
                ]
                for place, column in enumerate(columns):
                    pixel = (Ptr.at(table[r * len(columns) + place], f32) + c).load(lanes, count)
                    for k, factor in enumerate(factors):
                        i, between = divmod(column - k * dilation, stride)
                        if not between and 0 <= i < _OUTPUTS:
                            totals[i].set(fma(pixel, factor, totals[i]))
            for i, total in enumerate(totals):
                (sums + i * pitch + c).store(total.get())

        vectors(channels, lanes, some_channels)

    floats = PointerTo(f32)
    return Routine(
        f"opweld_slide_{taps}_{stride}_{dilation}",
        [WORDS, i64, floats, i64, floats, i64],
        body=body,
    )


@kernel(
    packed.depthwise_conv,
    Form.ANCHOR,
    dtypes=[f32],
    inputs=[_IMAGES, Takes(Format.ND)],
    output=_IMAGES,
)
def depthwise(
    out: Epilogue,
    x: View,
    taps: View,
    *,
    strides: Ints,
    dilations: Ints,
    before: Shape,
    after: Shape,
) -> None:
    x = View(x.origin, Layout.dense(x.shape, Format.NHWC.order(4)))
    (batch, channels, height, width), (kh, kw) = out.shape, map(sizes.estimate, taps.shape[:2])
    columns, lanes = _columns(kw, strides[1], dilations[1]), target().tiling.lanes(f32)
    pitch = sizes.round_up(channels, lanes)
    units = [Run(0, batch), Run(2, height), Run(3, sizes.ceil_div(width, _OUTPUTS))]
    table = scratch(i64, kh * len(columns))
    sums = scratch(f32, _OUTPUTS * pitch)
    blank = scratch_of_zeros(f32, channels)
    cycles = count_of(units) * (pitch // lanes * _OUTPUTS * (kh * kw // 2 + out.cost) + 50)
    with loop(*share(count_of(units), cycles=cycles)) as unit:
        corner = Point(unravel(unit, units))
        top, left = corner[2] * strides[0] - before[0], corner[3] * _OUTPUTS
        first, stop = taps_inside(top, x.shape[2], kh, dilations[0])
        places = vector_of(columns, i64) + (left * strides[1] - before[1])
        with loop(first, stop) as r:
            line = x.pointer({0: corner[0], 2: top + r * dilations[0]})
            (table + (r - first) * len(columns)).store(
                addresses_along(line, places, x.shape[3], channels, blank)
            )
        _sliding_window(kw, strides[1], dilations[1])(
            table, stop - first, taps.pointer({0: first}), channels, sums, pitch
        )
        with loop(minimum(width - left, _OUTPUTS)) as i:
            finish_row(
                out, Point({**corner.index, 3: left + i}, 1), sums + i * pitch, channels, lanes
            )
