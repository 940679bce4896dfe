"""Kernels that check indices, read at them, and find them."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from opweld import opset
from opweld.dsl.control import each_lane, either, loop, repeat_while, when
from opweld.dsl.function import target
from opweld.dsl.layout import Layout, Run, merge_axes
from opweld.dsl.shuffles import permuted
from opweld.dsl.storage import from_stored, stored_type
from opweld.dsl.values import Int, Val, Var, clamp, lane_bits, minimum, val, where
from opweld.dsl.view import Point, View
from opweld.dtypes import STORED, boolean, i32, i64
from opweld.ir.sizes import Size, ceil_div, product
from opweld.kernels.core.formats import Format
from opweld.kernels.core.group import Epilogue
from opweld.kernels.core.registry import AGNOSTIC, ANY_DTYPE, Form, Takes, kernel
from opweld.kernels.core.task import fault_if
from opweld.kernels.loops.copying import as_bits
from opweld.kernels.loops.lines import each_point, walk
from opweld.kernels.loops.strides import with_usual_strides
from opweld.opset import coordinates, indexing
from opweld.opset.indexing import INDEX_OUT_OF_RANGE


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
    return _Lookup(x, axis, indices, lambda point: point, lambda point: point).at(point)


@kernel(opset.gather, Form.POINT, dtypes=STORED, inputs=[AGNOSTIC, ANY_DTYPE], cost=4)
def gather(point: Point, x: View, indices: View, *, axis: int) -> Val:
    of_indices = {axis + i: i for i in range(indices.rank)}
    of_x = {i if i < axis else i - 1 + indices.rank: i for i in range(x.rank) if i != axis}
    return _Lookup(x, axis, indices, partial(_seen, of_indices), partial(_seen, of_x)).at(point)


def _seen(axes: Mapping[int, int], point: Point) -> Point:
    """The point in a tensor that has only some of its axes, under other numbers."""
    index = {own: point[axis] for axis, own in axes.items()}
    if point.axis is None or point.axis not in axes:
        return Point(index)
    return Point(index, axes[point.axis], point.lanes, point.count)


class _Lookup(NamedTuple):
    """Reads `x` at `indices` along `axis`. The functions map a point of the result into each."""

    x: View
    axis: int
    indices: View
    in_indices: Callable[[Point], Point]
    in_x: Callable[[Point], Point]

    def at(self, point: Point) -> Val:
        index = self.indices.load(self.in_indices(point))
        if index.lanes == 1:
            return self._checked(point, index)

        def slowly() -> Val:
            """For negative indices and faults."""
            return point.lane_by_lane(self.x.dtype, self.at)

        index = (index if point.count is point.lanes else where(point.mask, index, index[0])).to(
            i64
        )
        size = val(self.x.shape[self.axis])

        def separately() -> Val:
            return either(_all_below(index, size), lambda: self._lanes(point), slowly)

        if self.in_x(point).axis not in (None, self.axis):
            is_uniform = _all_below(index - index[0], 1)
            return either(is_uniform, lambda: self._checked(point, index[0]), separately)
        if point.lanes * self.x.dtype.computed.bytes > target().tiling.vector_bytes:
            return separately()
        # Resampling reads near neighbours, which one vector holds.
        first = clamp(index[0], 0, size - point.lanes)
        window = self.in_x(point).along(self.axis, first, point.lanes, point.lanes)
        is_near = _all_below(index - first, point.lanes) & (first >= 0)
        return either(
            is_near & (val(self.x.strides[self.axis]) == 1),
            lambda: permuted(
                self.x.pointer(window.index).load(point.lanes), (index - first).to(i32)
            ),
            separately,
        )

    def _checked(self, point: Point, index: Val) -> Val:
        """All lanes have the same index."""
        wrapped, outside = wrapped_index(index, self.x.shape[self.axis])
        place = self.in_x(point).moved({self.axis: wrapped})
        place = Point(place.index) if place.axis == self.axis else place
        return either(
            outside,
            lambda: val(0, self.x.dtype.computed, point.lanes),
            lambda: self.x.load(place).splat(point.lanes),
        )

    def _lanes(self, point: Point) -> Val:
        """Each lane has an index of its own, which is in range."""
        assert point.axis is not None
        x, stored = self.x, stored_type(self.x.dtype)
        bits = val(0, stored, point.lanes)
        for lane in range(point.count if isinstance(point.count, int) else point.lanes):
            real = lane if isinstance(point.count, int) else minimum(point.count - 1, lane)
            one = Point({**point.index, point.axis: point[point.axis] + real})
            index = self.indices.load(self.in_indices(one)).to(i64)
            element = x.pointer({**self.in_x(one).index, self.axis: index})
            bits = bits.with_lane(lane, element.of(stored).load())
        return from_stored(bits, x.dtype)


def _all_below(index: Val, size: Int) -> Val:
    """And none negative."""
    return lane_bits((index | (val(size) - 1 - index)) < 0) == 0


@kernel(
    coordinates.gather_slices, Form.WHOLE, inputs=[AGNOSTIC, ANY_DTYPE], output=Takes(Format.ND)
)
def gather_slices(out: Epilogue, x: View, *indices: View) -> None:
    """Each slice is found once, and then copied. One at a bad index becomes zeros."""
    y, rank, depth = as_bits(out.view), max(each.rank for each in indices), len(indices)
    points = [Run(axis, size) for axis, size in enumerate(y.shape[:rank]) if size != 1]
    shape, lanes = y.shape[rank:], target().tiling.lanes(y.dtype)

    def copy_slice(x: View, point: Point) -> None:
        index, strays = {}, val(False, boolean)
        for axis, each in enumerate(indices):
            given = each.broadcast(y.shape[:rank]).load(point)
            index[axis], outside = wrapped_index(given, x.shape[axis])
            strays |= outside
        source = View(x.pointer(index), Layout(shape, x.strides[depth:]))
        to = View(y.pointer(point.index), Layout(shape, y.strides[rank:]))
        runs = merge_axes(shape, range(len(shape)), [source.layout, to.layout])
        with when(strays, rarely=True), loop(product(shape)) as i:
            to.origin[i] = 0
        with when(~strays):
            walk(runs, lanes, lambda place: to.store(place, source.load(place)))

    cost = 2 * ceil_div(product(shape), lanes) + 4 * depth
    with_usual_strides(lambda x: each_point(points, cost, partial(copy_slice, x)), as_bits(x))


@kernel(
    opset.true_indices,
    Form.WHOLE,
    dtypes=[i64],
    inputs=[Takes(dtype=boolean)],
    output=Takes(Format.ND),
)
def true_indices(out: Epilogue, mask: View, *, count: Size) -> None:
    runs = [Run(axis, size) for axis, size in enumerate(mask.shape) if size != 1]
    found, lanes = Var(0), 2 * target().tiling.lanes(boolean)

    def append(index: Mapping[int, Int]) -> None:
        with when(found < count):
            for axis in range(mask.rank):
                out.view.store(Point({0: axis, 1: found}), val(index.get(axis, 0)))
        found.set(found + 1)

    def search(point: Point) -> None:
        with each_lane(mask.load(point) & point.mask) as lane:
            append({**point.index, **{axis: point[axis] + lane for axis, _ in runs[-1:]}})

    walk(runs, lanes, search)
    with repeat_while(lambda: found < count):
        append({})
