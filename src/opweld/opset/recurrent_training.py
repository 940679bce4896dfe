"""A recurrent layer that can be trained: its steps, and backpropagation through time.

Sequences are [time, batch, features]. `given` is the projected input, and the states are the
output `h` and, for an LSTM, the memory `c`.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from opweld.ir import Value
from opweld.ir.sizes import product
from opweld.opset.activations import sigmoid
from opweld.opset.elementwise import less_equal, tanh, where
from opweld.opset.indexing import concat, gather
from opweld.opset.loops import scan
from opweld.opset.recurrent import STANDARD_CELLS, Projection, recurrent
from opweld.opset.reductions import reduce_sum
from opweld.opset.sources import literal, tensor_of
from opweld.opset.views import (
    broadcast_to,
    chunks,
    flipped,
    narrow,
    reshape,
    squeeze,
    swap_last,
    unsqueeze,
)


class _Step(NamedTuple):
    """What the forward pass had at one step. `recalled` is the projection of the old `h`."""

    given: Value
    recalled: Value
    old: Sequence[Value]


class _Pull(NamedTuple):
    """The gradients of a `_Step`. That of the old `h` leaves out its part in `recalled`."""

    given: Value
    recalled: Value
    old: Sequence[Value | None]
    output: Value | None = None  # the cell's output itself, if a layer may project it


def _split(joined: Value, count: int) -> list[Value]:
    return chunks(joined, -1, [joined.shape[-1] // count] * count)


def _tanh_backward(step: _Step, d_h: Value) -> _Pull:
    h = tanh(step.given + step.recalled)
    d_sum = d_h * (1 - h * h)
    return _Pull(d_sum, d_sum, [None])


def _relu_backward(step: _Step, d_h: Value) -> _Pull:
    d_sum = where(less_equal(step.given + step.recalled, 0), literal(0, d_h.dtype), d_h)
    return _Pull(d_sum, d_sum, [None])


def _gru_backward(step: _Step, d_h: Value) -> _Pull:
    (*given, given_new), (*recalled, recalled_new) = _split(step.given, 3), _split(step.recalled, 3)
    reset, update = (sigmoid(a + b) for a, b in zip(given, recalled, strict=True))
    new = tanh(given_new + reset * recalled_new)
    d_new = d_h * (1 - update) * (1 - new * new)
    d_reset = d_new * recalled_new * reset * (1 - reset)
    d_update = d_h * (step.old[0] - new) * update * (1 - update)
    d_given, d_recalled = (concat(d_reset, d_update, d, axis=-1) for d in (d_new, d_new * reset))
    return _Pull(d_given, d_recalled, [d_h * update])


def _lstm_backward(step: _Step, d_h: Value, d_c: Value) -> _Pull:
    gates = zip(_split(step.given, 4), _split(step.recalled, 4), strict=True)
    squashings: list[Callable[[Value], Value]] = [sigmoid, sigmoid, tanh, sigmoid]
    i, f, g, o = (squash(a + b) for squash, (a, b) in zip(squashings, gates, strict=True))
    c = step.old[1]
    squashed = tanh(f * c + i * g)
    d_c += d_h * o * (1 - squashed * squashed)
    d_gates = concat(
        d_c * g * i * (1 - i),
        d_c * c * f * (1 - f),
        d_c * i * (1 - g * g),
        d_h * squashed * o * (1 - o),
        axis=-1,
    )
    return _Pull(d_gates, d_gates, [None, d_c * f], o * squashed)


# By the names of the standard cells.
_BACKWARD: dict[str, Callable[..., _Pull]] = {
    "t": _tanh_backward,
    "p": _relu_backward,
    "rzn": _gru_backward,
    "ifco": _lstm_backward,
}


def _as_rows(x: Value) -> Value:
    return reshape(x, shape=(product(x.shape[:-1]), x.shape[-1]))


def _summed_over_steps(d_results: Value, operands: Value) -> Value:
    """The gradient of the weights of a projection."""
    return swap_last(_as_rows(d_results)) @ _as_rows(operands)


class Recurrence(NamedTuple):
    """`narrowing` is an LSTM's matrix that projects its output to fewer features."""

    gates: str
    recurrent: Projection
    narrowing: Value | None = None

    def forward(
        self, given: Value, initial: Sequence[Value], *, keeps: bool
    ) -> tuple[Sequence[Value], Sequence[Value]]:
        """The last states, and each step's `h`. With `keeps`, all that `backward` needs follows."""
        if not (keeps or self.narrowing):
            return self._in_one_kernel(given, initial)

        def step(trip: Value, *old: Value) -> tuple[list[Value], list[Value]]:
            h, *rest = STANDARD_CELLS[self.gates](self.recurrent, gather(given, trip, axis=0), *old)
            h = h @ swap_last(self.narrowing) if self.narrowing else h
            return [h, *rest], [h, self.recurrent(old[0]), *old[1:]] if keeps else [h]

        return scan(given.shape[0], initial, step)

    def _in_one_kernel(
        self, given: Value, initial: Sequence[Value]
    ) -> tuple[Sequence[Value], Sequence[Value]]:
        weights, bias, *states = (unsqueeze(x, [0]) for x in (*self.recurrent, *initial))
        lengths = broadcast_to(tensor_of(given.shape[0]), shape=given.shape[1:2])
        operands = unsqueeze(given, [2]), weights, bias, lengths, *states
        outputs, *last = recurrent.results(*operands, gates=self.gates, backward=(0,))
        return [squeeze(state, [0]) for state in last], [squeeze(outputs, [2])]

    def backward(
        self, given: Value, h: Value, kept: Sequence[Value], d_outputs: Value, d_last: list[Value]
    ) -> list[Value]:
        """The gradients of `given`, the initial states and the weights. `h` is the initial one."""
        (outputs, recalled, *memories), count = kept, given.shape[0]
        earlier = narrow(outputs, axis=0, start=0, count=count - 1)
        previous = reshape(concat(unsqueeze(h, [0]), earlier, axis=0), shape=outputs.shape)

        def step(trip: Value, d_h: Value, *d_rest: Value) -> tuple[list[Value], list[Value]]:
            def now(x: Value) -> Value:
                return gather(x, tensor_of(count - 1) - trip, axis=0)

            d_h += now(d_outputs)
            seen = _Step(now(given), now(recalled), [now(x) for x in (previous, *memories)])
            d_output = d_h @ self.narrowing if self.narrowing else d_h
            pull = _BACKWARD[self.gates](seen, d_output, *d_rest)
            direct, *others = pull.old
            through = pull.recalled @ self.recurrent.weights
            items = [pull.given] if pull.recalled is pull.given else [pull.given, pull.recalled]
            items += [d_h, pull.output] if self.narrowing and pull.output else []
            return [through + direct if direct else through, *filter(None, others)], items

        d_initial, stacks = scan(count, d_last, step)  # the stacks run backward in time
        d_narrowing = [_summed_over_steps(*stacks[-2:])] if self.narrowing else []
        d_recalled = stacks[0 if self.narrowing else -1]
        d_weights = _summed_over_steps(d_recalled, flipped(previous, 0))
        d_bias = reduce_sum(d_recalled, axes=(0, 1))
        return [flipped(stacks[0], 0), *d_initial, d_weights, d_bias, *d_narrowing]
