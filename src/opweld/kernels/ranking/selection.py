"""Finding the smallest few of some integer keys, in order. Equal keys keep their order."""

from functools import cache
from typing import NamedTuple

from opweld.dsl.control import each_lane, leave, loop, repeat_while, when
from opweld.dsl.function import target
from opweld.dsl.memory import Ptr, stack
from opweld.dsl.routine import WORDS, Parameter, PointerTo, Routine
from opweld.dsl.values import (
    Int,
    Val,
    Var,
    ceil_div,
    intrinsic,
    lane_bits,
    lane_numbers,
    maximum,
    minimum,
    val,
    where,
)
from opweld.dtypes import DType, i32, i64, u32, u64
from opweld.ir import Size
from opweld.kernels.core.task import scratch

_SLACK = 32  # keys past the end of a list, so that its last vector is whole
_MOST_COMPARED = 96  # keys that are sorted by comparing every pair
_DIGIT_BITS = 8


def key_type(dtype: DType) -> DType:
    return i64 if dtype.bits == 64 else i32


def key_of(x: Val, *, descending: bool, nan_first: bool) -> Val:
    """A signed integer that is smaller for an element that comes earlier. Both zeros are equal."""
    dtype = key_type(x.dtype)
    lowest, highest = dtype.limits
    if x.dtype.is_float:
        bits = (x + 0).bitcast(dtype)
        key = bits ^ (bits >> dtype.bits - 1 & highest)
    else:
        key = x.bitcast(dtype) ^ lowest if x.dtype in (u32, u64) else x.to(dtype)
    key = ~key if descending else key
    return where(x != x, lowest if nan_first else highest, key) if x.dtype.is_float else key


class Ranking(NamedTuple):
    """Keys, each with its place in the list that it came from."""

    keys: Ptr
    places: Ptr

    def after(self, count: Int) -> "Ranking":
        return Ranking(self.keys + count, self.places + count)

    def put(self, position: Int, key: Val, place: Val) -> None:
        self.keys[position], self.places[position] = key, place


class Selector:
    """One thread's memory for selecting among at most `most` keys. The caller fills `keys`."""

    def __init__(self, dtype: DType, most: Size) -> None:
        room = most + _SLACK
        self.keys = scratch(dtype, room)
        self._work = Ranking(scratch(dtype, 2 * room), scratch(i64, 2 * room))

    def smallest(self, wanted: Int, count: Int) -> Ranking:
        """The `wanted` smallest of the first `count` keys, which stay as they are."""
        return self._work.after(_select(self.keys.dtype)(self.keys, count, wanted, *self._work))


@cache
def _select(dtype: DType) -> Routine:
    """Filter by a bound, and sort what passes. It returns the offset of the result."""

    def body(keys: Ptr, count: Val, wanted: Val, found: Ptr, places: Ptr) -> None:
        lanes, work = 2 * target().tiling.lanes(dtype), Ranking(found, places)
        (keys + count).store(val(dtype.limits[1], dtype, lanes))
        bound = Var(val(dtype.limits[1], dtype))
        with when((count >= wanted * 2) & (count > lanes)):
            bound.set(_bound(keys, count, wanted, found, lanes))
        passed = _filter(keys, count, wanted, bound, work, lanes)
        with when(passed <= _MOST_COMPARED):
            _sort_by_ranks(work, work.after(count + _SLACK), passed, lanes // 2)
            leave(count + _SLACK)
        leave(_radix_sort(work, count + _SLACK, passed))

    parameters: list[Parameter] = [PointerTo(dtype), i64, i64, PointerTo(dtype), WORDS]
    return Routine(f"opweld_select_{dtype}", parameters, i64, body)


def _bound(keys: Ptr, count: Val, wanted: Val, minima: Ptr, lanes: int) -> Val:
    """A key that at least `wanted` keys do not exceed, and seldom many more.

    The keys are dealt into groups, and bisection finds a bound on that many of the groups' minima.
    Neighbours go to different groups, so sorted keys are no harder than shuffled ones.
    """
    groups = minimum(ceil_div(wanted * 4, lanes), count // lanes) * lanes
    least, most = (Var(val(limit, keys.dtype, lanes)) for limit in reversed(keys.dtype.limits))
    with loop(0, groups, lanes) as group:
        smallest = Var((keys + group).load(lanes))
        with loop(group + groups, count, groups) as at:
            smallest.set(minimum(smallest, (keys + at).load(lanes)))
        (minima + group).store(smallest.get())
        least.set(minimum(least, smallest))
        most.set(maximum(most, smallest))
    low, high = Var(least.fold(minimum)), Var(most.fold(maximum))
    with repeat_while(lambda: low < high):
        middle, within = (low & high) + ((low ^ high) >> 1), Var(0)
        with loop(0, groups, lanes) as group:
            is_within = (minima + group).load(lanes) <= middle
            within.set(within + intrinsic("ctpop", lane_bits(is_within)))
        high.set(where(within >= wanted, middle, high))
        low.set(where(within <= wanted + wanted // 8, middle + 1, low))
    return high.get()


def _filter(keys: Ptr, count: Val, wanted: Val, bound: Val, to: Ranking, lanes: int) -> Val:
    """Copy the keys up to `bound`, and count them. It stops taking ties once they are enough."""
    passed, ties, limit = Var(0), Var(0), Var(bound)
    stricter = maximum(bound, keys.dtype.limits[0] + 1) - 1
    with (
        loop(0, count, lanes) as at,
        each_lane((keys + at).load(lanes) <= limit) as lane,
    ):
        key = keys[at + lane]
        to.put(passed, key, at + lane)
        passed.set(passed + (at + lane < count).to(i64))
        ties.set(ties + (key == bound).to(i64))
        with when(ties == wanted):
            limit.set(stricter)
    return passed.get()


def _sort_by_ranks(source: Ranking, to: Ranking, count: Val, lanes: int) -> None:
    """Each key goes after all that precede it. Counting those takes no branches."""
    dtype = source.keys.dtype
    with loop(0, count, lanes) as first:
        own, numbers = (
            (source.keys + first).load(lanes),
            first.to(dtype) + lane_numbers(lanes, dtype),
        )
        ranks = Var(val(0, dtype, lanes))
        with loop(count) as i:
            other = source.keys[i]
            ranks.set(ranks + ((other < own) | (other == own) & (i.to(dtype) < numbers)).to(dtype))
        (spilled := stack(dtype, lanes)).store(ranks.get())
        with loop(first, minimum(first + lanes, count)) as i:
            to.put(spilled[i - first].to(i64), source.keys[i], source.places[i])


def _radix_sort(work: Ranking, spare: Val, count: Val) -> Val:
    """From the lowest digit up, between the offsets 0 and `spare`. It returns where it ended."""
    unsigned, buckets = u64 if work.keys.dtype is i64 else u32, 1 << _DIGIT_BITS
    least, most = Var(work.keys[0]), Var(work.keys[0])
    with loop(count) as i:
        least.set(minimum(least, work.keys[i]))
        most.set(maximum(most, work.keys[i]))
    offset, shift, starts = Var(0), Var(val(0, unsigned)), stack(i64, buckets)
    unsorted = Var((most - least).bitcast(unsigned))  # digits that all keys share are skipped

    def digit(key: Val) -> Val:
        return ((key - least).bitcast(unsigned) >> shift & buckets - 1).to(i64)

    with repeat_while(lambda: unsorted != 0):
        source, to, total = work.after(offset), work.after(spare - offset), Var(0)
        with loop(buckets) as bucket:
            starts[bucket] = 0
        with loop(count) as i:
            starts[digit(source.keys[i])] += 1
        with loop(buckets) as bucket:
            size, starts[bucket] = starts[bucket], total
            total.set(total + size)
        with loop(count) as i:
            bucket = digit(key := source.keys[i])
            to.put(position := starts[bucket], key, source.places[i])
            starts[bucket] = position + 1
        offset.set(spare - offset)
        shift.set(shift + _DIGIT_BITS)
        unsorted.set(unsorted >> _DIGIT_BITS)
    return offset.get()
