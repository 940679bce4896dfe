"""Kernels that create or move elements, and the layouts of views."""

from functools import reduce

from opweld import opset
from opweld.dsl.control import either, loop, when
from opweld.dsl.layout import Layout, Run
from opweld.dsl.storage import convert
from opweld.dsl.values import Int, Val, Var, clamp, lane_numbers, maximum, val, where
from opweld.dsl.view import Point, View, unravel
from opweld.dtypes import STORED, Array, DType, boolean, i64, u32
from opweld.ir import Shape, Size
from opweld.ir.sizes import at_most, product
from opweld.kernels.core.formats import Format
from opweld.kernels.core.group import Epilogue
from opweld.kernels.core.registry import AGNOSTIC, ANY_DTYPE, Form, Takes, kernel
from opweld.kernels.core.task import fault_if
from opweld.kernels.loops.copying import copy_view
from opweld.opset import indexing, random, views
from opweld.opset.indexing import INDEX_OUT_OF_RANGE

kernel(opset.reshape, Form.VIEW, dtypes=DType)(Layout.reshaped)
kernel(opset.transpose, Form.VIEW, dtypes=DType)(Layout.transposed)
kernel(opset.broadcast_to, Form.VIEW, dtypes=DType)(Layout.broadcast)
kernel(opset.narrow, Form.VIEW, dtypes=DType)(Layout.narrowed)
for _check in (views.bounded, views.provided):
    kernel(_check, Form.VIEW, dtypes=STORED)(lambda layout, **_: layout)


@kernel(views.copy, Form.WHOLE, dtypes=DType)
def copy(out: Epilogue, x: View, *, order: tuple[int, ...]) -> None:
    copy_view(x, out.view)


@kernel(opset.concat, Form.WHOLE, dtypes=STORED)
def concat(out: Epilogue, *pieces: View, axis: int) -> None:
    start: Size = 0
    for piece in pieces:
        place = Layout(piece.shape, out.view.strides)
        copy_view(piece, View(out.view.pointer({axis: start}), place))
        start += piece.shape[axis]


@kernel(indexing.append, Form.WHOLE, dtypes=STORED, output=Takes(Format.ND))
def append(out: Epilogue, stack: View, rows: View) -> None:
    """The host program has left the stack's elements in place."""
    copy_view(
        rows, View(out.view.pointer({0: stack.shape[0]}), Layout(rows.shape, out.view.strides))
    )


@kernel(opset.constant, Form.POINT, dtypes=STORED, cost=0)
def constant(point: Point, *, value: Array) -> Val:
    """Only for one element. Larger constants are arguments of the program."""
    return val(value.item(), DType.of(value.dtype).computed)


@kernel(opset.from_sizes, Form.POINT)
def from_sizes(point: Point, *, values: Shape, shape: tuple[int, ...], dtype: DType) -> Val:
    def element(point: Point) -> Val:
        strides = Layout.dense(shape).strides
        position = sum((point[axis] * stride for axis, stride in enumerate(strides)), val(0))
        chosen = reduce(lambda x, i: where(position == i, values[i], x), range(len(values)), val(0))
        return convert(chosen, dtype)

    return (
        convert(val(values[0]), dtype) if len(values) == 1 else point.lane_by_lane(dtype, element)
    )


@kernel(opset.iota, Form.POINT, dtypes=[i64])
def iota(point: Point, *, count: Size) -> Val:
    if count == 1:
        return val(0)
    return point[0] + lane_numbers(point.lanes)


def wrapped_index(index: Val, size: Size, *, wrap: bool = True) -> tuple[Val, Val]:
    """Wrap a negative index, and say whether it is out of range, which also fails the call."""
    index = index.to(i64)
    wrapped = where(index < 0, index + size, index) if wrap else index
    outside = (wrapped < 0) | (wrapped >= size)
    fault_if(outside, INDEX_OUT_OF_RANGE, index, size)
    return wrapped, outside


@kernel(indexing.checked_index, Form.ELEMENT, dtypes=[i64], inputs=[ANY_DTYPE], cost=3)
def checked_index(index: Val, *, size: Size, wrap: bool) -> Val:
    wrapped, outside = wrapped_index(index, size, wrap=wrap)
    return where(outside, 0, wrapped)


@kernel(indexing.gather_elements, Form.POINT, inputs=[AGNOSTIC, ANY_DTYPE], cost=20)
def gather_elements(point: Point, x: View, indices: View, *, axis: int) -> Val:
    def read(point: Point) -> Val:
        wrapped, outside = wrapped_index(indices.load(point), x.shape[axis])
        zero = val(0, x.dtype.computed)
        return either(outside, lambda: zero, lambda: x.load(point.moved({axis: wrapped})))

    return point.lane_by_lane(x.dtype, read)


@kernel(random.random_bits, Form.POINT, dtypes=[u32], inputs=[ANY_DTYPE], cost=10)
def random_bits(point: Point, key: View, *, shape: Shape) -> Val:
    strides = Layout.dense(shape).strides
    place = sum((point[axis] * stride for axis, stride in enumerate(strides)), val(0))
    step = val(0 if point.axis is None else strides[point.axis])
    places, whole = place + lane_numbers(point.lanes) * step, key.load(Point())
    high = val(0) if at_most(product(shape), 1 << 32) else places >> 32
    low = place.to(u32) + lane_numbers(point.lanes, u32) * step.to(u32)
    bits: Val = random.hashed(low, high.to(u32), whole.to(u32), (whole >> 32).to(u32))
    return bits


@kernel(opset.gather, Form.POINT, dtypes=STORED, inputs=[AGNOSTIC, ANY_DTYPE], cost=4)
def gather(point: Point, x: View, indices: View, *, axis: int) -> Val:
    index_axes, size = range(axis, axis + indices.rank), x.shape[axis]
    source_axis = {i: i for i in range(axis)}
    source_axis |= {i - 1 + indices.rank: i for i in range(axis + 1, x.rank)}

    def read(point: Point) -> Val:
        index = indices.load(Point({i - axis: point[i] for i in index_axes}))
        wrapped, outside = wrapped_index(index, size)
        at = {source: point[i] for i, source in source_axis.items()} | {axis: wrapped}
        along = None if point.axis is None else source_axis[point.axis]
        return either(
            outside,
            lambda: val(0, x.dtype.computed, point.lanes),
            lambda: x.load(Point(at, along, point.lanes, point.count)).splat(point.lanes),
        )

    return point.lane_by_lane(x.dtype, read) if point.axis in index_axes else read(point)


def _folded(position: Val, size: Size, mode: str) -> Val:
    """Map an index outside [0, size) to the one that the padding mode repeats."""
    if mode == "edge":
        return clamp(position, 0, size - 1)
    period = maximum(size if mode == "wrap" else 2 * size - 2, 1)
    phase = where(position < 0, period - 1 - ~position % period, position % period)
    return where(phase < size, phase, period - phase)


@kernel(opset.pad, Form.POINT, cost=4)
def pad(point: Point, x: View, fill: View, *, before: Shape, after: Shape, mode: str) -> Val:
    padded = [axis for axis in range(x.rank) if (before[axis], after[axis]) != (0, 0)]

    def read(point: Point) -> Val:
        """Valid only for one lane, or if all lanes are inside `x` along the vector's axis."""
        at: dict[int, Int] = {}
        inside = val(True, boolean)
        for axis in padded:
            position = point[axis] - before[axis]
            inside &= (position >= 0) & (position < x.shape[axis])
            at[axis] = position if mode == "constant" else _folded(position, x.shape[axis], mode)
        if mode != "constant":
            return x.load(point.moved(at)).splat(point.lanes)
        return either(
            inside,
            lambda: x.load(point.moved(at)).splat(point.lanes),
            lambda: fill.load(Point()).splat(point.lanes),
        )

    if point.axis is None or point.axis not in padded:
        return read(point)
    first = point[point.axis] - before[point.axis]
    interior = (first >= 0) & (first + point.count <= x.shape[point.axis])
    return either(interior, lambda: read(point), lambda: point.lane_by_lane(x.dtype, read))


@kernel(
    opset.true_indices,
    Form.WHOLE,
    dtypes=[i64],
    inputs=[Takes(dtype=boolean)],
    output=Takes(Format.ND),
)
def true_indices(out: Epilogue, mask: View, *, count: Size) -> None:
    runs = [Run(*each) for each in enumerate(mask.shape)]
    found = Var(0)

    def append(point: Point) -> None:
        for axis in range(mask.rank):
            out.view.store(Point({0: axis, 1: found}), point[axis])
        found.set(found + 1)

    with loop(product(mask.shape)) as position:
        point = Point(unravel(position, runs))
        with when(mask.load(point) & (found < count)):
            append(point)
    with loop(found.get(), count):
        append(Point())
