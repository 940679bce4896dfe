"""Writing at indices."""

from opweld.dsl.control import loop, when
from opweld.dsl.function import target
from opweld.dsl.view import Point, View
from opweld.kernels.core.group import Epilogue
from opweld.kernels.core.registry import AGNOSTIC, ANY_DTYPE, Form, kernel
from opweld.kernels.core.task import phase
from opweld.kernels.loops.copying import copy_view
from opweld.kernels.loops.elementwise import ELEMENTS
from opweld.kernels.loops.gathering import wrapped_index
from opweld.kernels.loops.lines import each_line
from opweld.opset import indexing
from opweld.opset.indexing import COMBINERS


@kernel(indexing.scatter, Form.WHOLE, inputs=[AGNOSTIC, ANY_DTYPE])
def scatter(
    out: Epilogue, x: View, indices: View, updates: View, *, axis: int, combine: str
) -> None:
    """One thread handles each line, so that repeated indices combine in order."""
    indices = indices.broadcast(updates.shape)

    def update(point: Point) -> None:
        position, outside = wrapped_index(indices.load(point), x.shape[axis])
        with when(~outside):
            place, value = point.moved({axis: position}), updates.load(point)
            if combine != "replace":
                value = ELEMENTS[COMBINERS[combine]].emit(out.view.load(place), value)
            out.view.store(place, value)

    def line(start: Point) -> None:
        with loop(updates.shape[axis]) as i:
            point = start.moved({axis: i})
            if point.axis is None or indices.strides[point.axis] == 0:
                update(point)
            else:
                with loop(point.count) as lane:
                    update(Point({**point.index, point.axis: point[point.axis] + lane}))

    with phase():
        copy_view(x, out.view)
    with phase():
        each_line(updates, axis, 4 * target().tiling.lanes(x.dtype), 20, line)
