"""Sampling [batch, channels, *space] at a grid of points, and the gradients of that.

A grid is [batch, *points, axes]. Its coordinates go from -1 to 1, with the last axis first.
"""

from typing import NamedTuple

from opweld.ir import Size, Value
from opweld.opset import elementwise as e
from opweld.opset.indexing import concat, filled, positions, scatter
from opweld.opset.libm import fmod
from opweld.opset.reductions import reduce_sum
from opweld.opset.resampling import Filter, Taps, for_weighting, sampled, tables_of
from opweld.opset.sources import literal, tensor_of
from opweld.opset.taps import corners, weight_type
from opweld.opset.views import as_matrix, moved_axis, narrow, pick, reshape, unsqueeze

PADDINGS = ("zeros", "border", "reflection")


def _reflected(place: Value, low: Value, high: Value) -> tuple[Value, Value]:
    """Also whether it still moves in the same direction."""
    span = high - low
    phase = fmod(e.absolute(place - low), e.maximum(2 * span, 1))
    is_forward = e.equal(e.less(place, low), e.less(span, phase))
    return low + e.minimum(phase, e.maximum(2 * span - phase, 0)), is_forward


class _Axis(NamedTuple):
    taps: Taps
    slopes: Value | None  # the derivatives of the weights by the grid's coordinate


class Sampler(NamedTuple):
    filter: Filter
    padding: str
    align_corners: bool

    def __call__(self, x: Value, grid: Value) -> Value:
        taps = [axis.taps for axis in self._axes(x, grid)]
        y = x if x.dtype.is_float else for_weighting(x, self.filter)
        return moved_axis(sampled(y, positions(grid.shape[:-1], 0), taps), -1, 1)

    def image_gradient(self, grad: Value, x: Value, grid: Value) -> Value:
        taps = [axis.taps for axis in self._axes(x, grid)]
        tables = tables_of(x.shape[2:], taps, weight_type(x))
        pixels, row, weight = corners(x, positions(grid.shape[:-1], 0), *tables)
        (count, channels), shares = pixels.shape, moved_axis(grad, 1, -1)
        shares = shares * unsqueeze(weight, [-1]) if weight else shares
        # Row -1, for what is outside, wraps to a spare one.
        none, rows = filled((count + 1, channels), 0, grad.dtype), as_matrix(row, row.rank)
        sums = scatter(none, rows, as_matrix(shares, shares.rank - 1), axis=0, combine="add")
        shape = (x.shape[0], *x.shape[2:], channels)
        return moved_axis(reshape(narrow(sums, axis=0, start=0, count=count), shape=shape), -1, 1)

    def grid_gradient(self, grad: Value, x: Value, grid: Value) -> Value:
        """Along an axis, the derivative is a sampling too, with slopes in place of weights."""
        if self.filter.mode == "nearest":
            return filled(grid.shape, 0, grad.dtype)
        axes, parts = self._axes(x, grid), []
        for along in reversed(axes):
            taps = [(axis.taps[0], axis.slopes) if axis is along else axis.taps for axis in axes]
            change = sampled(x, positions(grid.shape[:-1], 0), taps)
            parts.append(reduce_sum(change * moved_axis(grad, 1, -1), axes=(grid.rank - 1,)))
        return concat(*parts, axis=-1)

    def _axes(self, x: Value, grid: Value) -> list[_Axis]:
        space = x.shape[2:]
        return [self._axis(pick(grid, -1, len(space) - 1 - i), n) for i, n in enumerate(space)]

    def _axis(self, coordinate: Value, size: Size) -> _Axis:
        unit, last = coordinate + 1, tensor_of(size - 1, coordinate.dtype)
        position = unit * 0.5 * last if self.align_corners else (unit * (last + 1) - 1) * 0.5
        margin = literal(0 if self.align_corners else 0.5, coordinate.dtype)
        rate = last * 0.5 + margin
        if self.padding == "reflection":
            position, is_forward = _reflected(position, -margin, last + margin)
            rate = e.where(is_forward, rate, -rate)
        elif self.padding == "border":  # where every tap is the edge, and the weights are finite
            position = e.clipped(position, -2, last + 2)
        pads_taps = self.padding != "zeros" and self.filter.mode == "cubic"
        if self.padding != "zeros" and not pads_taps:  # flat from the edges on
            is_inner = e.logical_and(e.less(0, position), e.less(position, last))
            rate = e.where(is_inner, rate, literal(0, rate.dtype))
            position = e.clipped(position, 0, last)
        places, weights = self.filter.taps(position)
        slopes = weights and self.filter.slope(position - places) * rate
        if pads_taps and self.padding == "reflection":
            places, _ = _reflected(places, -margin, last + margin)
        return _Axis((e.clipped(places, 0, last) if pads_taps else places, weights), slopes)
