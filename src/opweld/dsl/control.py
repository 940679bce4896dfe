"""Control flow. `with loop(...)` emits a loop, where a Python `for` would unroll."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from opweld.dsl.function import current
from opweld.dsl.values import Int, Number, Val, Var, lane_bits, lowest_bit, val
from opweld.dtypes import i32


@contextmanager
def when(condition: Val, *, rarely: bool = False) -> Iterator[None]:
    """A body that runs `rarely` is moved aside, and takes no registers from the code around it."""
    function = current()
    builder = function.builder
    body, after = builder.new_block(), builder.new_block()
    builder.branch_on(condition.llvm, body, after, rarely=rarely)
    builder.block = body
    with function.scope():
        yield
    if not builder.block.is_terminated:
        builder.branch(after)
    builder.block = after


def choose(
    condition: Val | bool, if_true: Callable[[], None], if_false: Callable[[], None] = lambda: None
) -> None:
    """An if and its else. A condition that is known now emits only one of them."""
    if isinstance(condition, bool):
        (if_true if condition else if_false)()
        return
    with when(condition):
        if_true()
    with when(~condition):
        if_false()


def either(condition: Val, if_true: Callable[[], Val], if_false: Callable[[], Val]) -> Val:
    """Like `where`, but only the chosen function runs. Both give one type."""
    function = current()
    builder = function.builder
    first, second, after = (builder.new_block() for _ in range(3))
    builder.branch_on(condition.llvm, first, second, rarely=False)
    arrivals = []
    for block, body in ((first, if_true), (second, if_false)):
        builder.block = block
        with function.scope():
            value = body()
            arrivals.append((value.llvm, builder.block))
        builder.branch(after)
    builder.block = after
    return value.like(builder.phi(arrivals))


@contextmanager
def repeat_while(condition: Callable[[], Val]) -> Iterator[None]:
    builder = current().builder
    head = builder.new_block()
    builder.branch(head)
    builder.block = head
    with when(condition()):
        yield
        builder.branch(head)


@contextmanager
def loop(start: Int, stop: Int | None = None, step: Int = 1) -> Iterator[Val]:
    """The arguments of `range`, with a positive step."""
    if stop is None:
        start, stop = 0, start
    if (
        isinstance(start, int)
        and isinstance(stop, int)
        and isinstance(step, int)
        and 0 < stop - start <= step
    ):
        yield val(start)  # our light pipeline would keep a loop of one trip
        return
    counter, limit = Var(start), val(stop).like(val(stop).llvm)
    with repeat_while(lambda: counter < limit):
        yield counter.get()
        counter.set(counter + step)


@contextmanager
def each_bit(bits: Val) -> Iterator[Val]:
    """A loop over the places of the bits that are set."""
    left = Var(bits)
    with repeat_while(lambda: left != 0):
        yield lowest_bit(left)
        left.set(left & (left - 1))


def each_lane(mask: Val) -> AbstractContextManager[Val]:
    """A loop over the lanes that are true."""
    return each_bit(lane_bits(mask))


def vectors(
    size: Int, lanes: int, body: Callable[[Val, Int], None], start: Int = 0, stop: Int | None = None
) -> None:
    """Call `body(position, count)` for whole vectors, and again for the short one that ends `size`.

    `start`, and `stop` unless it is `size`, are multiples of `lanes`.
    """
    end = val(size if stop is None else stop)
    whole = end - end % lanes
    if not isinstance(size, int) or size >= lanes:
        known = size - size % lanes if isinstance(size, int) and stop is None else whole
        with loop(start, known, lanes) as position:
            body(position, lanes)
    if lanes > 1 and (isinstance(size, Val) or size // lanes * lanes != size):
        with when((whole < end) & (whole >= start)):
            body(whole, size % lanes if isinstance(size, int) else end - whole)


def leave(status: Number | None = None) -> None:
    """Return from the routine, with its result if it has one. A plain number is an i32."""
    builder = current().builder
    if status is None:
        builder.ret()
    else:
        builder.ret((status if isinstance(status, Val) else val(status, i32)).llvm)
