"""Writing at indices."""

from collections.abc import Callable
from functools import partial

from opweld.dsl.control import choose, loop, vectors, when
from opweld.dsl.function import target
from opweld.dsl.values import Val, lane_bits, maximum, minimum
from opweld.dsl.view import Point, View, unravel
from opweld.ir.sizes import ceil_div
from opweld.kernels.core.group import Epilogue
from opweld.kernels.core.registry import AGNOSTIC, ANY_DTYPE, Form, kernel
from opweld.kernels.core.task import share, threads
from opweld.kernels.loops.elementwise import ELEMENTS
from opweld.kernels.loops.gathering import wrapped_index
from opweld.kernels.loops.lines import is_innermost, lines_of
from opweld.kernels.loops.nest import count_of
from opweld.opset import indexing
from opweld.opset.indexing import COMBINERS

_LINE_BYTES = 64  # threads share no cache line of a row


@kernel(indexing.scatter, Form.UPDATE, inputs=[AGNOSTIC, ANY_DTYPE])
def scatter(
    out: Epilogue, x: View, indices: View, updates: View, *, axis: int, combine: str
) -> None:
    _update(out.view, indices.broadcast(updates.shape), updates, axis, combine)


def _update(out: View, indices: View, updates: View, axis: int, combine: str) -> None:
    """One thread handles each line along the axis, so that repeated indices combine in order."""
    runs, count = lines_of(axis, updates, indices, out), updates.shape[axis]
    lanes = target().tiling.lanes(out.dtype)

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
            with loop(point.count) as lane:
                update_one(Point({**point.index, across: point[across] + lane}))

        index = indices.load(point)
        is_uniform = lane_bits((index != index[0]) & point.mask) == 0
        choose(is_uniform, lambda: checked(index[0], partial(write, point)), each_lane)

    if not runs or is_innermost(axis, updates):
        with loop(*share(count_of(runs), cycles=count_of(runs) * count * 4)) as unit:
            line = Point(unravel(unit, runs))
            with loop(count) as i:
                update_one(line.moved({axis: i}))
        return
    *outer, (across, width) = runs
    grain = max(_LINE_BYTES // out.dtype.bytes, lanes)
    grains = ceil_div(width, grain)
    # As few strips as there are threads, since each strip reads all the indices again.
    strips = minimum((threads() - 1) // maximum(count_of(outer), 1) + 1, grains)
    cycles = count_of(outer) * count * (width // 2 + 10)
    with loop(*share(strips * count_of(outer), cycles=cycles)) as unit:
        line, strip = Point(unravel(unit // strips, outer)), unit % strips
        start, stop = (
            minimum(each * grains // strips * grain, width) for each in (strip, strip + 1)
        )

        def each_vector(row: Point, body: Callable[[Point], None]) -> None:
            vectors(width, lanes, lambda at, n: body(row.along(across, at, lanes, n)), start, stop)

        with loop(count) as i:
            row = line.moved({axis: i})
            if indices.strides[across] == 0:
                checked(indices.load(row), lambda at: each_vector(row, partial(write, position=at)))
            else:
                each_vector(row, update_vector)
