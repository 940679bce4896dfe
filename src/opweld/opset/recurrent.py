"""Running a cell along [time, batch, features], where each sequence may have its own length."""

from collections.abc import Callable

from opweld.dtypes import i64
from opweld.ir import Value
from opweld.opset.elementwise import as_dtype, less, where
from opweld.opset.indexing import gather, gather_elements, positions
from opweld.opset.loops import scan
from opweld.opset.sources import literal
from opweld.opset.views import broadcast_to, flipped, reshape, unsqueeze, with_size


def reversed_within(x: Value, lengths: Value, time_axis: int, batch_axis: int) -> Value:
    """Each sequence of a batch backward, but for what follows its length."""
    shape = with_size((1,) * x.rank, batch_axis, x.shape[batch_axis])
    time, length = positions(x.shape, time_axis), reshape(as_dtype(lengths, i64), shape=shape)
    source = where(less(time, length), length - 1 - time, time)
    return gather_elements(x, broadcast_to(source, shape=x.shape), axis=time_axis)


def backward_in_time(x: Value, lengths: Value | None) -> Value:
    return reversed_within(x, lengths, 0, 1) if lengths else flipped(x, 0)


def recurrence(
    cell: Callable[..., list[Value]], projected: Value, initial: list[Value], lengths: Value | None
) -> list[Value]:
    """The outputs of all steps, and the last states. Past its length, a sequence gives zeros."""
    zero = literal(0, projected.dtype)
    length = unsqueeze(as_dtype(lengths, i64), [1]) if lengths else None

    def step(trip: Value, *states: Value) -> tuple[list[Value], list[Value]]:
        following = cell(gather(projected, trip, axis=0), *states)
        following = [
            reshape(new, shape=old.shape) for new, old in zip(following, states, strict=True)
        ]
        if length is None:
            return following, following[:1]
        live = less(trip, length)
        kept = [where(live, new, old) for new, old in zip(following, states, strict=True)]
        return kept, [where(live, following[0], zero)]

    shape = (projected.shape[1], initial[0].shape[-1])
    final, (y,) = scan(projected.shape[0], [reshape(s, shape=shape) for s in initial], step)
    return [y, *final]
