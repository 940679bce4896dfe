"""RNN, GRU and LSTM cells, and running one along [time, batch, features]."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

from opweld.dtypes import FLOATS, i64
from opweld.ir import Shape, Size, Trait, Value, check, composite
from opweld.ir.composite import composite_with
from opweld.ir.requirements import require_equal
from opweld.opset.activations import relu, sigmoid
from opweld.opset.coordinates import gather_slices
from opweld.opset.elementwise import as_dtype, common_dtype, less, tanh, where
from opweld.opset.indexing import gather, positions, stack
from opweld.opset.loops import scan
from opweld.opset.packed import pack, unpack
from opweld.opset.sources import literal, tensor_of
from opweld.opset.views import (
    broadcast_to,
    chunks,
    copy,
    flattened,
    flipped,
    pick,
    reshape,
    swap_axes,
    swap_last,
    unsqueeze,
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
    time, batch = (positions(x.shape[:2], axis) for axis in (time_axis, batch_axis))
    length = reshape(as_dtype(lengths, i64), shape=batch.shape)
    source = where(less(time, length), length - 1 - time, time)
    return gather_slices(x, batch, source) if time_axis else gather_slices(x, source, batch)


def _one_way(
    cell: Cell, of_output: Projection, given: Value, is_live: Value | None, initial: list[Value]
) -> list[Value]:
    def step(trip: Value, *states: Value) -> tuple[list[Value], list[Value]]:
        following = cell(of_output, gather(given, trip, axis=0), *states)
        following = [
            reshape(new, shape=old.shape) for new, old in zip(following, states, strict=True)
        ]
        if is_live is None:
            return following, following[:1]
        live = gather(is_live, trip, axis=0)
        kept = [where(live, new, old) for new, old in zip(following, states, strict=True)]
        return kept, [where(live, following[0], literal(0, given.dtype))]

    final, (y,) = scan(given.shape[0], initial, step)
    return [y, *final]


def _as_loops(
    cells: Sequence[Cell],
    given: Value,
    of_output: Projection,
    lengths: Value | None,
    initial: Sequence[Value],
    backward: Sequence[int],
) -> list[Value]:
    results = []
    for way, (cell, is_backward) in enumerate(zip(cells, backward, strict=True)):
        in_order = partial(flipped, axis=0) if is_backward else lambda x: x
        times = in_order(positions((given.shape[0], 1, 1), 0))
        is_live = less(times, unsqueeze(lengths, [1])) if lengths else None
        own = Projection(*(pick(x, 0, way) for x in of_output))
        states = [pick(state, 0, way) for state in initial]
        y, *final = _one_way(cell, own, in_order(pick(given, 2, way)), is_live, states)
        results.append([in_order(y), *final])
    outputs, *finals = zip(*results, strict=True)
    return [stack(outputs, 2), *(stack(each, 0) for each in finals)]


# The cells that have a kernel, by the order of their gates. t is tanh, and p the positive part.
STANDARD_CELLS: dict[str, Cell] = {
    "t": partial(rnn_cell, activations=[tanh]),
    "p": partial(rnn_cell, activations=[relu]),
    "rzn": partial(gru_cell, order="rzn"),
    "zrn": partial(gru_cell, order="zrn"),
    "ifco": partial(lstm_cell, order="ifco"),
    "iofc": partial(lstm_cell, order="iofc"),
}


@composite
def recurrent(
    given: Value,
    weights: Value,
    bias: Value,
    lengths: Value,
    *initial: Value,
    gates: str,
    backward: tuple[int, ...],
) -> list[Value]:
    """`recurrent_layer` with a standard cell, from the projected input."""
    check(gates in STANDARD_CELLS, f"there is no cell with the gates {gates!r}")
    check(len(initial) == 1 + ("f" in gates), f"cannot have {len(initial)} states")
    check((given.rank, weights.rank) == (4, 3) and backward, "needs a direction, and ranks 4 and 3")
    check(lengths.dtype is i64, "needs lengths in i64")
    common_dtype(given, weights, bias, *initial, among=FLOATS)
    (steps, batch, *_), ways, hidden = given.shape, len(backward), weights.shape[2]
    columns = len(gates) * hidden
    shapes = [(steps, batch, ways, columns), (ways, columns, hidden), (ways, columns), (batch,)]
    shapes += [(ways, batch, hidden)] * len(initial)
    operands = map(_shaped, (given, weights, bias, lengths, *initial), shapes)
    given, weights, bias, lengths, *states = operands
    cells = [STANDARD_CELLS[gates]] * ways
    return _as_loops(cells, given, Projection(weights, bias), lengths, states, backward)


def _shaped(x: Value, shape: Shape) -> Value:
    check(x.rank == len(shape), f"an operand has rank {x.rank}, not {len(shape)}")
    for sizes in zip(x.shape, shape, strict=True):
        require_equal(*sizes, "sizes {} and {} differ")
    return reshape(x, shape=shape)


def pack_gates(weights: Value, gates: int, width: int) -> Value:
    """Panels of recurrent weights. Those of all gates for the same hidden units are neighbours."""
    ways, _, hidden = weights.shape
    panels = pack(swap_last(reshape(weights, shape=(ways, gates, hidden, hidden))), width=width)
    interleaved = copy(swap_axes(panels, 1, 2), order=tuple(range(panels.rank)))
    return reshape(interleaved, shape=(ways, gates * panels.shape[2], hidden, width))


@composite_with(Trait.INTERNAL)
def packed_recurrent(
    given: Value,
    panels: Value,
    bias: Value,
    lengths: Value,
    *initial: Value,
    gates: str,
    backward: tuple[int, ...],
) -> Any:
    check(panels.rank == 4 and gates, "needs gates, and panels of rank 4")
    ways, count, hidden, width = panels.shape
    blocks = reshape(panels, shape=(ways, count // len(gates), len(gates), hidden, width))
    matrices = swap_last(unpack(swap_axes(blocks, 1, 2), hidden, given))
    weights = reshape(matrices, shape=(ways, len(gates) * hidden, hidden))
    attributes = {"gates": gates, "backward": backward}
    return recurrent.expand_all([given, weights, bias, lengths, *initial], attributes)


def recurrent_layer(
    cells: str | Sequence[Cell],
    x: Value,
    initial: Sequence[Value],
    projections: tuple[Projection, Projection],
    lengths: Value | None,
    backward: Sequence[bool],
) -> Sequence[Value]:
    """The outputs, as [time, batch, directions, hidden], and the last states.

    `cells` are the gates of a standard cell, or a cell for each direction. The states, and the
    projections of the input and of the output, have the directions as their first axis. Past its
    length, a sequence gives zeros.
    """
    (weights, bias), of_output = projections
    (steps, batch, _), (ways, columns, features) = x.shape, weights.shape
    joined = reshape(weights, shape=(ways * columns, features)), flattened(bias)
    given = reshape(Projection(*joined)(x), shape=(steps, batch, ways, columns))
    states = [reshape(s, shape=(ways, batch, of_output.weights.shape[2])) for s in initial]
    lengths = lengths and as_dtype(lengths, i64)
    if isinstance(cells, str) and steps != 1:
        lengths = broadcast_to(lengths or tensor_of(steps), shape=(batch,))
        operands = [given, *of_output, lengths, *states]
        return recurrent.results(*operands, gates=cells, backward=tuple(map(int, backward)))
    cells = [STANDARD_CELLS[cells]] * len(backward) if isinstance(cells, str) else cells
    return _as_loops(cells, given, of_output, lengths, states, backward)
