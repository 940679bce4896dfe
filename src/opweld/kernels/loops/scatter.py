"""Writing at indices."""

from collections.abc import Callable
from functools import partial

from opweld.dsl.control import choose, loop, when
from opweld.dsl.values import Val, lane_bits
from opweld.dsl.view import Point, View
from opweld.kernels.core.group import Epilogue
from opweld.kernels.core.registry import AGNOSTIC, ANY_DTYPE, Form, kernel
from opweld.kernels.core.task import slow_path
from opweld.kernels.loops.elementwise import ELEMENTS
from opweld.kernels.loops.indices import wrapped_index
from opweld.kernels.loops.lines import Strip, each_strip, is_innermost, lines_of
from opweld.kernels.loops.nest import sweep
from opweld.opset import indexing
from opweld.opset.indexing import COMBINERS


@kernel(indexing.scatter, Form.UPDATE, inputs=[AGNOSTIC, ANY_DTYPE])
def scatter(
    out: Epilogue, x: View, indices: View, updates: View, *, axis: int, combine: str
) -> None:
    _update(out.view, indices.broadcast(updates.shape), updates, axis, combine)


def _update(out: View, indices: View, updates: View, axis: int, combine: str) -> None:
    """One thread handles each line along the axis, so that repeated indices combine in order."""
    runs, count = lines_of(axis, updates, indices, out), updates.shape[axis]

    def write(point: Point, position: Val) -> None:
        place, value = point.moved({axis: position}), updates.load(point)
        if combine != "replace":
            value = ELEMENTS[COMBINERS[combine]].emit(out.load(place), value)
        out.store(place, value)

    def checked(index: Val, body: Callable[[Val], None]) -> None:
        position, outside = wrapped_index(index, out.shape[axis])
        with when(~outside):
            body(position)

    def update_one(point: Point) -> None:
        checked(indices.load(point), partial(write, point))

    def update_vector(point: Point) -> None:
        """Graph networks repeat one index along each row."""

        def each_lane() -> None:
            across = runs[-1].axis
            with loop(point.count) as lane:
                update_one(Point({**point.index, across: point[across] + lane}))

        index = indices.load(point)
        is_uniform = lane_bits((index != index[0]) & point.mask) == 0
        choose(is_uniform, lambda: checked(index[0], partial(write, point)), each_lane)

    def along_line(start: Point) -> None:
        with loop(count) as i:
            update_one(start.moved({axis: i}))

    def along_strip(strip: Strip) -> None:
        with loop(count) as i:
            if indices.strides[strip.across.axis] == 0:
                index = indices.load(strip.corner.moved({axis: i}))
                checked(index, lambda at: strip.each_vector({axis: i}, partial(write, position=at)))
            else:
                strip.each_vector({axis: i}, update_vector)

    if is_innermost(axis, updates):
        slow_path("updates one element at a time")
        sweep(runs, 1, count * 4, along_line)
    else:
        each_strip(runs, out.dtype, count, along_strip)
