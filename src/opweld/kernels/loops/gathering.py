"""Kernels that read at indices."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from opweld import opset
from opweld.dsl.control import either
from opweld.dsl.function import target
from opweld.dsl.shuffles import permuted
from opweld.dsl.storage import from_stored, stored_type
from opweld.dsl.values import Int, Val, clamp, lane_bits, minimum, val, where
from opweld.dsl.view import Point, View
from opweld.dtypes import STORED, i32, i64
from opweld.kernels.core.registry import AGNOSTIC, ANY_DTYPE, Form, kernel
from opweld.kernels.loops.indices import wrapped_index
from opweld.kernels.loops.slices import gather_alone
from opweld.opset import indexing


@kernel(indexing.gather_elements, Form.POINT, inputs=[AGNOSTIC, ANY_DTYPE], cost=20)
def gather_elements(point: Point, x: View, indices: View, *, axis: int) -> Val:
    return _Lookup(x, axis, indices, lambda point: point, lambda point: point).at(point)


@kernel(
    opset.gather,
    Form.POINT,
    dtypes=STORED,
    inputs=[AGNOSTIC, ANY_DTYPE],
    cost=4,
    alone=gather_alone,
)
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
