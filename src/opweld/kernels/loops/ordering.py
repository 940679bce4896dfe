"""Sorting along an axis."""

from opweld.dsl.control import either, loop, repeat_while
from opweld.dsl.memory import Ptr
from opweld.dsl.values import Val, Var, minimum, val, where
from opweld.dsl.view import Point, View
from opweld.dtypes import boolean, i64
from opweld.kernels.core.group import Epilogue
from opweld.kernels.core.registry import ANY_DTYPE, Form, kernel
from opweld.kernels.core.task import scratch
from opweld.kernels.loops.lines import each_line
from opweld.opset import ordering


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

    each_line(x, axis, 1, 100, line)
