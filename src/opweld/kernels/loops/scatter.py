"""Writing at indices."""

from collections.abc import Callable
from functools import partial

from opweld.dsl.control import choose, loop, vectors, when
from opweld.dsl.function import target
from opweld.dsl.layout import Layout, Run
from opweld.dsl.values import Val, lane_bits, val
from opweld.dsl.view import Point, View
from opweld.dtypes import NUMBERS
from opweld.ir.sizes import Shape, product
from opweld.kernels.core.formats import Format
from opweld.kernels.core.group import Epilogue
from opweld.kernels.core.registry import AGNOSTIC, ANY_DTYPE, Form, Takes, kernel
from opweld.kernels.loops.elementwise import ELEMENTS
from opweld.kernels.loops.gathering import wrapped_index
from opweld.kernels.loops.lines import Strip, each_strip, is_innermost, lines_of
from opweld.kernels.loops.nest import sweep
from opweld.kernels.loops.strides import with_usual_strides
from opweld.opset import coordinates, indexing
from opweld.opset.indexing import COMBINERS
from opweld.opset.windows import Ints

_SHORTEST_VECTOR = 4  # elements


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
        sweep(runs, 1, count * 4, along_line)
    else:
        each_strip(runs, out.dtype, count, along_strip)


@kernel(coordinates.overlap_add, Form.WHOLE, dtypes=NUMBERS, output=Takes(Format.ND))
def overlap_add(
    out: Epilogue, blocks: View, *, space: Shape, strides: Ints, dilations: Ints
) -> None:
    """The image, seen through the windows, has the blocks' shape. Each plane adds them in order."""
    lanes, last, steps = target().tiling.lanes(blocks.dtype), blocks.rank - 1, out.view.strides[2:]
    moves = (step * n for each in (dilations, strides) for step, n in zip(steps, each, strict=True))
    image = View(out.view.origin, Layout(blocks.shape, (*out.view.strides[:2], *moves)))
    # Vectors need neighbours in the image: the positions, or else taps that seldom overlap.
    if strides[-1] == 1:
        vector_axis = last
    elif dilations[-1] == 1 and strides[-1] >= _SHORTEST_VECTOR:
        vector_axis = last - len(space)
    else:
        vector_axis = -1

    def add(blocks: View, point: Point, axis: int) -> None:
        if axis > last:
            image.store(point, image.load(point) + blocks.load(point))
        elif axis == vector_axis:
            size = blocks.shape[axis]
            vectors(
                size, lanes, lambda at, n: add(blocks, point.along(axis, at, lanes, n), axis + 1)
            )
        else:
            with loop(blocks.shape[axis]) as i:
                add(blocks, point.moved({axis: i}), axis + 1)

    def one_plane(plane: Point) -> None:
        first, zeros = out.view.pointer(plane.index), val(0, blocks.dtype.computed, lanes)
        vectors(product(space), lanes, lambda at, n: (first + at).store(zeros, n))
        with_usual_strides(lambda usual: add(usual, plane, 2), blocks)

    sweep(
        [Run(axis, blocks.shape[axis]) for axis in (0, 1)], 1, product(blocks.shape[2:]), one_plane
    )
