"""Sums that run at the speed of memory: `mv`, and `bias_add_grad`, whose weights are all 1.

Vectors run along whichever axis is closest in memory, which may be known only at run time. Terms
are added in short runs, and the runs in float64. A long sum is cut into parts by its shape alone,
so that threads can share it without changing the result.
"""

import operator
from collections.abc import Callable, Sequence
from functools import reduce

from opweld import opset
from opweld.dsl.control import choose, loop, repeat_while, vectors
from opweld.dsl.function import target
from opweld.dsl.layout import Run, merge_axes
from opweld.dsl.memory import Ptr, by_stride
from opweld.dsl.values import (
    Int,
    Val,
    Var,
    ceil_div,
    clamp,
    first_lanes,
    fma,
    minimum,
    val,
    vector_of,
    where,
)
from opweld.dsl.view import Point, View, unravel
from opweld.dtypes import COMPLEX, FLOATS, DType, f64, i32, i64
from opweld.ir import sizes
from opweld.kernels.formats import Format
from opweld.kernels.group import Formula
from opweld.kernels.nest import count_of
from opweld.kernels.registry import AGNOSTIC, Form, Takes, kernel
from opweld.kernels.task import common, phase, scratch, share
from opweld.opset.layers import channel_axis

_MOST_PARTS = 64
_SHORTEST_PART = {"across": 256, "along": 16384}  # terms
_BLOCK = {"across": 2048, "along": 8}  # sums in one unit of work
_TOGETHER = {"across": 8, "along": 4}  # streams of memory that are read at once
_LONGEST_RUN = 256  # vectors


class _Sums:
    """`out[c]` is the sum over `runs` of `x`, at index `c` of `axis`, each term times its weight."""

    def __init__(self, x: View, axis: int, runs: Sequence[Run], weights: View | None) -> None:
        self.x, self.count, self.stride = x, x.shape[axis], x.strides[axis]
        self.runs, self.weights = runs or [Run(axis, 1)], weights
        self.step, self.terms = x.strides[self.runs[-1].axis], count_of(runs)
        self.parts = 1 + x.dtype.is_complex  # lanes of one number
        self.narrow = x.dtype.part.computed
        self.wide = f64 if self.narrow.is_float else self.narrow
        self.lanes = 2 * target().tiling.lanes(x.dtype)
        self.totals = scratch(self.wide, (_BLOCK["across"] + self.lanes) * self.parts)

    def emit(self, out: View) -> None:
        across = self._is_across()

        def either(table: dict[str, int]) -> Val:
            by_name = (table["across"], table["along"])
            return val(by_name[not across]) if isinstance(across, bool) else where(across, *by_name)

        most = sizes.clamp(self.terms // _SHORTEST_PART["across"], 1, _MOST_PARTS)
        pieces, block = clamp(self.terms // either(_SHORTEST_PART), 1, most), either(_BLOCK)
        span = ceil_div(ceil_div(self.terms, pieces), 64) * 64
        pitch = sizes.round_up(self.count, self.lanes) * self.parts
        partial = common(self.wide, sizes.least(most - 1, 1) * most * pitch)

        def finish(first: Val, count: Int, total: Val) -> None:
            out.store(Point({0: first}, 0, self.lanes, count), total.to(self.narrow))

        with phase():
            blocks, cycles = (
                ceil_div(self.count, block),
                self.terms * self.count * self.x.dtype.bytes,
            )
            with loop(*share(pieces * blocks, cycles=cycles // 24 + self.count * 2)) as unit:
                piece, first = unit // blocks, unit % blocks * block
                count = minimum(self.count - first, block)
                self._block(across, first, count, piece * span, (piece + 1) * span)

                def deliver(c: Val, n: Int) -> None:
                    total, at = self._vector(self.totals, c), (first + c) * self.parts
                    choose(
                        pieces == 1,
                        lambda: finish(first + c, n, total),
                        lambda: (partial + piece * pitch + at).store(total, n * self.parts),
                    )

                vectors(count, self.lanes, deliver)
        with phase():
            units = where(pieces == 1, 0, sizes.ceil_div(self.count, self.lanes))
            with loop(*share(units, cycles=(most - 1) * self.count // 8)) as unit:
                total = Var(self._zeros(self.wide))
                with loop(pieces) as piece:
                    total.set(total + self._vector(partial + piece * pitch, unit * self.lanes))
                first = unit * self.lanes
                finish(first, minimum(self.count - first, self.lanes), total.get())

    def _is_across(self) -> Val | bool:
        """Whether a vector should hold one term of several sums, and not several terms of one."""
        facts = (self.stride, self.step, self.count, self.runs[-1].size)
        if all(isinstance(fact, int) for fact in facts[:2]) and isinstance(self.count, int):
            return self.count > 1 and abs(sizes.estimate(self.stride)) <= abs(
                sizes.estimate(self.step)
            )
        stride, step, count, length = map(val, facts)
        return (count > 1) & ((abs(stride) <= abs(step)) | (length == 1))

    def _zeros(self, dtype: DType) -> Val:
        return val(0, dtype, self.lanes * self.parts)

    def _vector(self, numbers: Ptr, position: Int) -> Val:
        return (numbers + position * self.parts).load(self.lanes * self.parts)

    def _block(self, across: Val | bool, first: Val, count: Val, start: Val, stop: Val) -> None:
        """Into `totals`: terms `start` to `stop` of `count` sums from the `first`."""
        with loop(0, count, self.lanes) as c:
            (self.totals + c * self.parts).store(self._zeros(self.wide))
        *outer, (axis, length) = self.runs
        term, stop = Var(start), minimum(stop, self.terms)
        with repeat_while(lambda: term < stop):
            line, within = (term // length, term % length) if outer else (val(0), term.get())
            terms = minimum(length - within, stop - term)
            origin = self.x.pointer(unravel(line, outer) | {axis: within}) + first * self.stride
            weights = self.weights.origin + within if self.weights else None
            line_of = (origin, weights, count, terms)
            choose(
                across,
                lambda: by_stride(self.stride, lambda stride: self._across(stride, *line_of)),
                lambda: by_stride(self.step, lambda step: self._along(step, *line_of)),
            )
            term.set(term + terms)

    def _across(
        self, stride: Int, origin: Ptr, weights: Ptr | None, count: Val, terms: Val
    ) -> None:
        def add(together: int, first: Val) -> None:
            rows = [origin + (first + i) * self.step for i in range(together)]
            factors = [weights[first + i] if weights else None for i in range(together)]

            def one(c: Val, n: Int) -> None:
                total = None
                for row, factor in zip(rows, factors, strict=True):
                    term = (row + c * stride).load(self.lanes, n, stride)
                    total = self._multiply_add(term, factor, total)
                assert total is not None
                updated = self._vector(self.totals, c) + total.to(self.wide)
                (self.totals + c * self.parts).store(updated)

            vectors(count, self.lanes, one)

        _in_groups(terms, _TOGETHER["across"], add)

    def _along(self, step: Int, origin: Ptr, weights: Ptr | None, count: Val, terms: Val) -> None:
        def add(together: int, first: Val) -> None:
            rows = [origin + (first + i) * self.stride for i in range(together)]
            with loop(0, terms, _LONGEST_RUN * self.lanes) as start:
                totals = [Var(self._zeros(self.narrow)) for _ in rows]

                def one(k: Val, n: Int) -> None:
                    factor = self._only(n, (weights + k).load(self.lanes, n)) if weights else None
                    for row, total in zip(rows, totals, strict=True):
                        term = self._only(n, (row + k * step).load(self.lanes, n, step))
                        total.set(self._multiply_add(term, factor, total.get()))

                stop = minimum(start + _LONGEST_RUN * self.lanes, terms)
                vectors(terms, self.lanes, one, start, stop)
                for i, total in enumerate(totals):
                    place = self.totals + (first + i) * self.parts
                    run = total.get().fold(operator.add, self.parts).to(self.wide)
                    place.store(place.load(self.parts) + run)

        _in_groups(count, _TOGETHER["along"], add)

    def _only(self, count: Int, vector: Val) -> Val:
        whole = count is self.lanes
        return vector if whole else where(first_lanes(count * self.parts, vector.lanes), vector, 0)

    def _multiply_add(self, term: Val, factor: Val | None, total: Val | None) -> Val:
        products: list[tuple[Val, Val]] = []
        if factor is None:
            return term if total is None else total + term
        if self.parts == 1:
            products = [(term, factor)]
        else:
            lanes = range(term.lanes)
            factor = factor.repeated(term.lanes)
            real, imaginary = (factor.shuffled([i & ~1 | part for i in lanes]) for part in (0, 1))
            signs = vector_of([-1, 1] * self.lanes, term.dtype)
            products = [(term, real), (term.shuffled([i ^ 1 for i in lanes]), imaginary * signs)]
        if total is None:
            total = operator.mul(*products.pop())
        return reduce(lambda so_far, pair: fma(*pair, so_far), products, total)


def _in_groups(count: Val, size: int, body: Callable[[int, Val], None]) -> None:
    """Call `body(size, first)` for whole groups, and `body(1, first)` for what is left."""
    whole = count - count % size
    with loop(0, whole, size) as first:
        body(size, first)
    with loop(whole, count) as first:
        body(1, first)


@kernel(
    opset.mv,
    Form.WHOLE,
    dtypes=FLOATS | COMPLEX,
    inputs=[Takes(shape=(-1, -1)), Takes(Format.ND, shape=(-1,))],
    output=Takes(shape=(-1,)),
)
def mv(out: Formula, a: View, x: View) -> None:
    _Sums(a, 0, [Run(1, a.shape[1])], x).emit(out.view)


@kernel(opset.bias_add_grad, Form.WHOLE, dtypes=FLOATS | {i32, i64}, inputs=[AGNOSTIC])
def bias_add_grad(out: Formula, grad: View, *, data_format: str) -> None:
    channels = channel_axis(data_format, grad.rank)
    others = [axis for axis in grad.layout.order if axis != channels]
    _Sums(grad, channels, merge_axes(grad.shape, others, [grad.layout]), None).emit(out.view)
