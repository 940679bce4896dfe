"""Kernels that copy, join and pad tensors, and the layouts of views."""

from opweld import opset
from opweld.dsl.control import either
from opweld.dsl.layout import Layout
from opweld.dsl.values import Int, Val, clamp, maximum, val, where
from opweld.dsl.view import Point, View
from opweld.dtypes import STORED, DType, boolean
from opweld.ir import Shape, Size
from opweld.kernels.core.group import Epilogue
from opweld.kernels.core.registry import Form, kernel
from opweld.kernels.loops.copying import copy_view
from opweld.opset import indexing, views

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
    parts = out.view.layout.pieces(axis, (piece.shape for piece in pieces))
    for piece, part in zip(pieces, parts, strict=True):
        copy_view(piece, out.view.part(part))


@kernel(indexing.append, Form.UPDATE, dtypes=STORED)
def append(out: Epilogue, stack: View, *pieces: View, axis: int) -> None:
    _, *parts = out.view.layout.pieces(axis, (piece.shape for piece in (stack, *pieces)))
    for piece, part in zip(pieces, parts, strict=True):
        copy_view(piece, out.view.part(part))


@kernel(indexing.update_slice, Form.UPDATE, dtypes=STORED)
def update_slice(out: Epilogue, x: View, new: View, *, axis: int, start: Size, step: int) -> None:
    copy_view(new, out.view.part(out.view.layout.narrowed(axis, start, new.shape[axis], step)))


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
