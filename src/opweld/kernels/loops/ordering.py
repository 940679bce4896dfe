"""Kernels that walk one axis in order: cumulative scans, sorting and scattering."""

from collections.abc import Callable

from opweld.dsl.control import either, loop, repeat_while, when
from opweld.dsl.function import target
from opweld.dsl.layout import Run
from opweld.dsl.memory import Ptr
from opweld.dsl.values import Val, Var, minimum, val, where
from opweld.dsl.view import Point, View
from opweld.dtypes import NUMBERS, boolean, f64, i64
from opweld.ir import Size
from opweld.kernels.core.group import Epilogue
from opweld.kernels.core.registry import AGNOSTIC, ANY_DTYPE, Form, kernel
from opweld.kernels.core.task import phase, scratch
from opweld.kernels.loops.copying import copy_view
from opweld.kernels.loops.elementwise import ELEMENTS
from opweld.kernels.loops.movement import wrapped_index
from opweld.kernels.loops.nest import sweep
from opweld.opset import indexing, ordering
from opweld.opset.indexing import COMBINERS


def _lines(x: View, axis: int, lanes: int, cost: Size, body: Callable[[Point], None]) -> None:
    """Run `body` on this task's lines along `axis`, vectorised across them if memory allows."""
    order = [each for each in x.layout.order if x.shape[each] != 1]
    runs = [Run(each, x.shape[each]) for each in order if each != axis]
    sweep(runs, 1 if order[-1:] == [axis] else lanes, x.shape[axis] * cost, body, piece=1)


@kernel(ordering.cumulative, Form.WHOLE, dtypes=NUMBERS)
def cumulative(out: Epilogue, x: View, *, axis: int, combine: str) -> None:
    wide, step = f64 if x.dtype.is_float else x.dtype, ELEMENTS[COMBINERS[combine]].emit

    def line(start: Point) -> None:
        total = Var(val(0, wide, start.lanes))
        with loop(x.shape[axis]) as i:
            point = start.moved({axis: i})
            term = x.load(point).to(wide)
            total.set(where(i == 0, term, step(total.get(), term)))
            out.view.store(point, total.to(x.dtype.computed))

    _lines(x, axis, target().tiling.lanes(x.dtype), 4, line)


@kernel(ordering.argsort, Form.WHOLE, dtypes=[i64], inputs=[ANY_DTYPE])
def argsort(out: Epilogue, x: View, *, axis: int, descending: bool) -> None:
    """A merge sort from the bottom up, between two buffers of indices."""
    count = x.shape[axis]
    keys, buffers = scratch(x.dtype.computed, count), [scratch(i64, count) for _ in range(2)]

    def precedes(a: Val, b: Val) -> Val:
        small, large = (keys[b], keys[a]) if descending else (keys[a], keys[b])
        return (small < large) | ((large != large) & (small == small))

    def merge(source: Ptr, merged: Ptr, start: Val, middle: Val, stop: Val) -> None:
        left, right = Var(start), Var(middle)
        with loop(start, stop) as i:
            from_right = either(
                (left < middle) & (right < stop),
                lambda: precedes(source[right], source[left]),
                lambda: left >= middle,
            )
            merged[i] = source[where(from_right, right, left)]
            right.set(right + from_right.to(i64))
            left.set(left + (~from_right).to(i64))

    def line(start: Point) -> None:
        with loop(count) as i:
            keys[i], buffers[0][i] = x.load(start.moved({axis: i})), i
        width, flipped = Var(1), Var(val(False, boolean))

        def buffer(which: Val) -> Ptr:
            return Ptr.at(where(which, buffers[1].address, buffers[0].address), i64)

        with repeat_while(lambda: width < count):
            with loop(0, count, width * 2) as first:
                edges = (minimum(first + width * k, count) for k in (1, 2))
                merge(buffer(flipped), buffer(~flipped), first, *edges)
            width.set(width * 2)
            flipped.set(~flipped)
        with loop(count) as i:
            out.view.store(start.moved({axis: i}), buffer(flipped)[i])

    _lines(x, axis, 1, 100, line)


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
        _lines(updates, axis, 4 * target().tiling.lanes(x.dtype), 20, line)
