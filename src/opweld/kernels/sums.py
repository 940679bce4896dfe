"""Memory-bound sums: `mv`, and `bias_add_grad`, whose weights are all 1.

Vectors run along whichever axis is closest in memory, which may be known only at run time. Short
partial sums are accumulated in float64. A long sum is cut into pieces by its shape alone, so that
threads can share it without changing the result.
"""

import operator
from collections.abc import Sequence

from opweld import opset
from opweld.dsl.control import choose, loop, repeat_while, vectors, when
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
    maximum,
    minimum,
    val,
    vector_of,
    where,
)
from opweld.dsl.view import Point, View, unravel
from opweld.dtypes import COMPLEX, FLOATS, DType, boolean, f64, i32, i64
from opweld.ir import sizes
from opweld.kernels.core.formats import Format
from opweld.kernels.core.group import Epilogue
from opweld.kernels.core.registry import AGNOSTIC, Form, Takes, kernel
from opweld.kernels.core.task import common, phase, scratch, share
from opweld.kernels.loops.nest import count_of
from opweld.opset.channels import channel_axis

_MOST_PIECES = 64
_FEWEST_ROWS, _FEWEST_ELEMENTS = 192, 16384  # in a piece
_WIDEST = 4096  # sums in one unit of work
_STREAMS_ACROSS, _STREAMS_ALONG = 4, 3  # memory streams that are read side by side
_RUN_ACROSS, _RUN_ALONG = 24, 64  # steps of a loop before its sums go to float64


class _Sums:
    """`out[c]` sums `x` over `runs`, at index `c` of `axis`, each term times its weight."""

    def __init__(self, x: View, axis: int, runs: Sequence[Run], weights: View | None) -> None:
        self.x, self.count, self.stride = x, x.shape[axis], x.strides[axis]
        self.runs, self.weights = runs or [Run(axis, 1)], weights
        self.step, self.terms = x.strides[self.runs[-1].axis], count_of(runs)
        self.parts = 1 + x.dtype.is_complex  # lanes of one number
        self.narrow = x.dtype.part.computed
        self.wide = f64 if self.narrow.is_float else self.narrow
        self.lanes = 2 * target().tiling.lanes(x.dtype)
        self.totals, self.recent = (
            scratch(dtype, (_WIDEST + self.lanes) * self.parts)
            for dtype in (self.wide, self.narrow)
        )

    def emit(self, out: View) -> None:
        across = self._is_across()

        def either(if_across: Int, if_along: Int) -> Val:
            return where(val(across, boolean), if_across, if_along)

        most = sizes.clamp(self.terms // _FEWEST_ROWS, 1, _MOST_PIECES)
        shortest = _FEWEST_ELEMENTS // either(maximum(self.count, 1), 1)
        fitting = clamp(val(self.terms) // maximum(shortest, _FEWEST_ROWS), 1, most)
        pieces = where(fitting > 1, fitting & ~1, 1)  # an even number shares out better
        span = ceil_div(ceil_div(self.terms, pieces), 16) * 16
        block = either(_WIDEST, clamp(self.count // 128, 1, 16) * _STREAMS_ALONG)
        pitch = sizes.round_up(self.count, self.lanes) * self.parts
        partial = common(self.wide, sizes.least(most - 1, 1) * most * pitch)

        def finish(first: Val, count: Int, total: Val) -> None:
            out.store(Point({0: first}, 0, self.lanes, count), total.to(self.narrow))

        with phase():
            blocks = ceil_div(self.count, block)
            cycles = self.terms * self.count * self.x.dtype.bytes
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
        """Sum terms `start` to `stop` into `totals`, for `count` sums from `first` on."""
        self._clear(self.totals, count)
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
        # Short contiguous rows are taken several at a time, as one longer row.
        joined = val(1)
        if weights is None and isinstance(stride, int) and stride == 1:
            joined = where((count == self.step) & (count < 4 * self.lanes), self.lanes, 1)
        apart = terms // joined // _STREAMS_ACROSS

        def add(streams: int, first: Val, stop: Val, rows: Val) -> None:
            width = count * rows
            self._clear(self.recent, width)
            with loop(first, stop) as row:
                numbers = [row + apart * i for i in range(streams)]
                starts = [origin + number * rows * self.step for number in numbers]
                factors = [weights[number] if weights else None for number in numbers]

                def one(c: Val, n: Int) -> None:
                    totals = [Var(self._vector(self.recent, c)), Var(self._zeros(self.narrow))]
                    for start, factor in zip(starts, factors, strict=True):
                        self._accumulate(
                            totals, (start + c * stride).load(self.lanes, n, stride), factor
                        )
                    (self.recent + c * self.parts).store(self._joined(totals))

                vectors(width, self.lanes, one)
            with loop(0, width, count) as start, loop(0, count, self.lanes) as c:
                run = self._vector(self.recent, start + c).to(self.wide)
                (self.totals + c * self.parts).store(self._vector(self.totals, c) + run)

        with loop(0, apart, _RUN_ACROSS) as first:
            add(_STREAMS_ACROSS, first, minimum(first + _RUN_ACROSS, apart), joined)
        with when((done := apart * _STREAMS_ACROSS * joined) < terms):
            add(1, done, terms, val(1))

    def _along(self, step: Int, origin: Ptr, weights: Ptr | None, count: Val, terms: Val) -> None:
        apart = count // _STREAMS_ALONG

        def add(streams: int, row: Val) -> None:
            numbers = [row + apart * i for i in range(streams)]
            starts = [origin + number * self.stride for number in numbers]
            with loop(0, terms, _RUN_ALONG * self.lanes) as first:
                totals = [[Var(self._zeros(self.narrow)) for _ in range(2)] for _ in numbers]

                def one(k: Val, n: Int) -> None:
                    factor = self._only(n, (weights + k).load(self.lanes, n)) if weights else None
                    for start, total in zip(starts, totals, strict=True):
                        term = self._only(n, (start + k * step).load(self.lanes, n, step))
                        self._accumulate(total, term, factor)

                vectors(
                    terms, self.lanes, one, first, minimum(first + _RUN_ALONG * self.lanes, terms)
                )
                for number, total in zip(numbers, totals, strict=True):
                    place = self.totals + number * self.parts
                    run = self._joined(total).fold(operator.add, self.parts).to(self.wide)
                    place.store(place.load(self.parts) + run)

        with loop(apart) as row:
            add(_STREAMS_ALONG, row)
        with loop(apart * _STREAMS_ALONG, count) as row:
            add(1, row)

    def _clear(self, numbers: Ptr, count: Val) -> None:
        with loop(0, count, self.lanes) as c:
            (numbers + c * self.parts).store(self._zeros(numbers.dtype))

    def _only(self, count: Int, vector: Val) -> Val:
        whole = count is self.lanes
        return vector if whole else where(first_lanes(count * self.parts, vector.lanes), vector, 0)

    def _accumulate(self, totals: Sequence[Var], term: Val, factor: Val | None) -> None:
        """Complex products use two accumulators, one for each part of the factor."""
        if factor is None or self.parts == 1:
            totals[0].set(totals[0] + term if factor is None else fma(term, factor, totals[0]))
            return
        for part, total in enumerate(totals):
            doubled = factor.shuffled([i % factor.lanes & ~1 | part for i in range(term.lanes)])
            total.set(fma(term, doubled, total))

    def _joined(self, totals: Sequence[Var]) -> Val:
        if self.parts == 1:
            return totals[0].get()
        by_real, by_imaginary = totals
        turned = by_imaginary.shuffled([i ^ 1 for i in range(by_real.lanes)])
        return fma(turned, vector_of([-1, 1] * self.lanes, self.narrow), by_real)


@kernel(
    opset.mv,
    Form.WHOLE,
    dtypes=FLOATS | COMPLEX,
    inputs=[Takes(shape=(-1, -1)), Takes(Format.ND, shape=(-1,))],
    output=Takes(shape=(-1,)),
)
def mv(out: Epilogue, a: View, x: View) -> None:
    _Sums(a, 0, [Run(1, a.shape[1])], x).emit(out.view)


@kernel(opset.bias_add_grad, Form.WHOLE, dtypes=FLOATS | {i32, i64}, inputs=[AGNOSTIC])
def bias_add_grad(out: Epilogue, grad: View, *, data_format: str) -> None:
    channels = channel_axis(data_format, grad.rank)
    others = [axis for axis in grad.layout.order if axis != channels]
    _Sums(grad, channels, merge_axes(grad.shape, others, [grad.layout]), None).emit(out.view)
