"""RNN, GRU and LSTM cells, and running one along [time, batch, features]."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from opweld.dtypes import i64
from opweld.ir import Size, Value
from opweld.opset.activations import sigmoid
from opweld.opset.elementwise import as_dtype, less, tanh, where
from opweld.opset.indexing import gather, gather_elements, positions
from opweld.opset.loops import scan
from opweld.opset.sources import literal
from opweld.opset.views import (
    broadcast_to,
    chunks,
    flipped,
    reshape,
    swap_last,
    unsqueeze,
    with_size,
)

Activation = Callable[[Value], Value]
# It takes the projection of its output, the projected input, and its states. It gives the next
# states, with the output first.
Cell = Callable[..., list[Value]]


class Projection(NamedTuple):
    """Weights of shape [gates * hidden, features], and a bias for each row."""

    weights: Value
    bias: Value

    def __call__(self, x: Value) -> Value:
        return x @ swap_last(self.weights) + self.bias


def _gates(joined: Value, order: str, hidden: Size) -> dict[str, Value]:
    return dict(zip(order, chunks(joined, -1, [hidden] * len(order)), strict=True))


def rnn_cell(
    recurrent: Projection, given: Value, h: Value, *, activations: Sequence[Activation]
) -> list[Value]:
    return [activations[0](given + recurrent(h))]


def gru_cell(
    recurrent: Projection,
    given: Value,
    h: Value,
    *,
    order: Literal["rzn", "zrn"],
    activations: Sequence[Activation] = (sigmoid, tanh),
    resets_first: bool = False,
) -> list[Value]:
    """The gates are reset (r), update (z) and new (n).

    With `resets_first`, the reset gate scales `h` before its projection, and not after.
    """
    (gating, renewing), hidden = activations, recurrent.weights.shape[1]
    gates = _gates(given, order, hidden)
    if resets_first:
        parts = (chunks(y, 0, [2 * hidden, hidden]) for y in recurrent)
        to_gates, to_new = map(Projection, *parts)
        recalled = _gates(to_gates(h), order[:2], hidden)
    else:
        recalled = _gates(recurrent(h), order, hidden)
    reset, update = (gating(gates[name] + recalled[name]) for name in "rz")
    new = renewing(gates["n"] + (to_new(reset * h) if resets_first else reset * recalled["n"]))
    return [(1 - update) * new + update * h]


def lstm_cell(
    recurrent: Projection,
    given: Value,
    h: Value,
    c: Value,
    *,
    order: str,
    activations: Sequence[Activation] = (sigmoid, tanh, tanh),
    peepholes: Value | None = None,
    coupled: bool = False,
) -> list[Value]:
    """The gates are input (i), forget (f), cell (c) and output (o).

    `peepholes` has the same order, without c. If `coupled`, the forget gate is 1 - i.
    """
    (gating, renewing, squashing), hidden = activations, recurrent.weights.shape[0] // 4
    gates = _gates(given + recurrent(h), order, hidden)
    peeps = _gates(peepholes, order.replace("c", ""), hidden) if peepholes else None

    def gate(name: str, memory: Value) -> Value:
        return gating(gates[name] + peeps[name] * memory if peeps else gates[name])

    entering = gate("i", c)
    c = (1 - entering if coupled else gate("f", c)) * c + entering * renewing(gates["c"])
    return [gate("o", c) * squashing(c), c]


def reversed_within(x: Value, lengths: Value, time_axis: int, batch_axis: int) -> Value:
    """Each sequence of a batch backward, but for what follows its length."""
    shape = with_size((1,) * x.rank, batch_axis, x.shape[batch_axis])
    time, length = positions(x.shape, time_axis), reshape(as_dtype(lengths, i64), shape=shape)
    source = where(less(time, length), length - 1 - time, time)
    return gather_elements(x, broadcast_to(source, shape=x.shape), axis=time_axis)


def _backward_in_time(x: Value, lengths: Value | None) -> Value:
    return reversed_within(x, lengths, 0, 1) if lengths else flipped(x, 0)


def recurrent_layer(
    cell: Cell,
    x: Value,
    initial: list[Value],
    projections: tuple[Projection, Projection],
    lengths: Value | None = None,
    *,
    backward: bool = False,
) -> list[Value]:
    """The outputs of all steps, and the last states. Past its length, a sequence gives zeros.

    The projections are of the input, whose steps all go through one product, and of the output.
    """
    of_input, of_output = projections
    projected = of_input(_backward_in_time(x, lengths) if backward else x)
    zero = literal(0, projected.dtype)
    length = unsqueeze(as_dtype(lengths, i64), [1]) if lengths else None

    def step(trip: Value, *states: Value) -> tuple[list[Value], list[Value]]:
        following = cell(of_output, gather(projected, trip, axis=0), *states)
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
    return [_backward_in_time(y, lengths) if backward else y, *final]
