"""Kernels that rank the elements along an axis: sorting, top-k and the place of an extreme."""

from contextlib import nullcontext

from opweld.dsl.control import choose, loop, vectors
from opweld.dsl.function import target
from opweld.dsl.values import Int, Val, Var, is_one, lane_numbers, minimum, val, where
from opweld.dsl.view import Point, View, unravel
from opweld.dtypes import i32, i64
from opweld.ir import Size
from opweld.ir.sizes import at_most, ceil_div, estimate, greatest, least
from opweld.kernels.core.group import Epilogue
from opweld.kernels.core.registry import ANY_DTYPE, Form, kernel
from opweld.kernels.core.task import common, phase, share
from opweld.kernels.loops.lines import is_innermost, lines_of
from opweld.kernels.loops.nest import count_of, sweep
from opweld.kernels.ranking.selection import Ranking, Selector, key_of, key_type
from opweld.opset import ordering
from opweld.opset.reductions import highest

_SHORTEST_PART = 1 << 14  # elements, whose keys stay in the cache
_PART_PER_WINNER = 128  # elements of a part for each that it selects, so that merging is cheap
_FEW, _SHORT_LINE = 8, 48  # winners and elements, up to which lines are sorted side by side
_SORTING = 30  # cycles for each element


@kernel(ordering.argsort, Form.WHOLE, dtypes=[i64], inputs=[ANY_DTYPE])
def argsort(out: Epilogue, x: View, *, axis: int, descending: bool) -> None:
    top_indices(out, x, axis=axis, count=x.shape[axis], descending=descending)


@kernel(ordering.top_indices, Form.WHOLE, dtypes=[i64], inputs=[ANY_DTYPE])
def top_indices(out: Epilogue, x: View, *, axis: int, count: Size, descending: bool) -> None:
    """A long line is cut into parts. Each selects its own, and a second phase selects of those."""
    size, runs, dtype = x.shape[axis], lines_of(axis, x, out.view), key_type(x.dtype)
    is_short = estimate(size) <= _SHORT_LINE or not is_innermost(axis, x)
    if (
        isinstance(count, int)
        and count <= _FEW
        and is_short
        and runs
        and estimate(runs[-1].size) >= _FEW
    ):
        _insert_few(x, out.view, axis, count, descending)
        return
    part_size = greatest(count * _PART_PER_WINNER, _SHORTEST_PART)
    parts = 1 if count == size else greatest(size // part_size, 1)
    lines, lanes = count_of(runs), target().tiling.lanes(dtype)
    cut_lines, finalists = lines * least(parts - 1, 1), parts * count
    selector = Selector(dtype, greatest(ceil_div(size, parts), finalists))
    winners = Ranking(common(dtype, cut_lines * finalists), common(i64, cut_lines * finalists))

    def select_in_part(unit: Val) -> None:
        line, part = Point(unravel(unit // parts, runs)), unit % parts
        start, stop = (each * size // parts for each in (part, part + 1))

        def read(at: Val, n: Int) -> None:
            elements = x.load(line.along(axis, start + at, lanes, n)).splat(lanes)
            (selector.keys + at).store(
                key_of(elements, descending=descending, nan_first=descending)
            )

        vectors(size if parts == 1 else stop - start, lanes, read)
        best = selector.smallest(count, stop - start)
        with loop(count) as i:
            choose(
                is_one(parts),
                lambda: out.view.store(line.moved({axis: i}), best.places[i]),
                lambda: winners.put(unit * count + i, best.keys[i], start + best.places[i]),
            )

    def merge_parts(number: Val) -> None:
        line, own = Point(unravel(number, runs)), winners.after(number * finalists)
        with loop(finalists) as i:
            selector.keys[i] = own.keys[i]
        best = selector.smallest(count, finalists)
        with loop(count) as i:
            out.view.store(line.moved({axis: i}), own.places[best.places[i]])

    cycles = lines * (size + finalists * _SORTING + 100)
    with (
        nullcontext() if parts == 1 else phase(),
        loop(*share(lines * parts, cycles=cycles)) as unit,
    ):
        select_in_part(unit)
    if parts != 1:
        with phase(), loop(*share(cut_lines, cycles=cut_lines * finalists * _SORTING)) as number:
            merge_parts(number)


def _insert_few(x: View, out: View, axis: int, count: int, descending: bool) -> None:
    """An insertion sort in registers, with a line in each lane."""
    size, dtype = x.shape[axis], key_type(x.dtype)
    lanes, counter = target().tiling.lanes(dtype), dtype if at_most(size, highest(i32)) else i64

    def select(line: Point) -> None:
        keys, places = (
            [Var(val(0, each, lanes)) for _ in range(count)] for each in (dtype, counter)
        )
        with loop(size) as i:
            element = x.load(line.moved({axis: i})).splat(lanes)
            key = key_of(element, descending=descending, nan_first=descending)
            precedes = [(key < held) | (i <= rank) for rank, held in enumerate(keys)]
            for column, new in ((keys, key), (places, i.to(counter))):
                for rank in reversed(range(count)):
                    arrival = where(precedes[rank - 1], column[rank - 1], new) if rank else new
                    column[rank].set(where(precedes[rank], arrival, column[rank]))
        for rank, place in enumerate(places):
            out.store(line.moved({axis: rank}), place.to(i64))

    sweep(lines_of(axis, x, out), lanes, size * (3 * count + 8), select, piece=8)


@kernel(ordering.arg_extreme, Form.WHOLE, dtypes=[i64], inputs=[ANY_DTYPE])
def arg_extreme(out: Epilogue, x: View, *, axis: int, largest: bool) -> None:
    """Each lane keeps the best key that it has met, and where it first met it."""
    size, runs, dtype = x.shape[axis], lines_of(axis, x, out.view), key_type(x.dtype)
    lanes, worst = 2 * target().tiling.lanes(dtype), dtype.limits[1]
    counter = dtype if at_most(size, highest(i32)) else i64
    within = not runs or (is_innermost(axis, x) and not at_most(size, lanes - 1))

    def search(line: Point) -> None:
        best, found = Var(val(worst, dtype, lanes)), Var(val(0, counter, lanes))

        def meet(point: Point) -> None:
            key = key_of(x.load(point), descending=largest, nan_first=True)
            if within and point.count is not lanes:
                key = where(point.mask, key, worst)
            found.set(where(key < best, point[axis].to(counter), found))
            best.set(minimum(best, key))

        if within:
            vectors(size, lanes, lambda at, n: meet(line.along(axis, at, lanes, n)))
            places = found + lane_numbers(lanes, counter)
            place = where(best == best.fold(minimum), places, highest(counter)).fold(minimum)
        else:
            with loop(size) as i:
                meet(line.moved({axis: i}))
            place = found.get()
        out.view.store(line, where(val(size) == 0, highest(i64), place.to(i64)))

    cost = (ceil_div(size, lanes) if within else size) * 8 + 20
    sweep(runs, 1 if within else lanes, cost, search, piece=8)
