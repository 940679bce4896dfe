"""The `rnn` operator: stacked SimpleRNN, GRU and LSTM layers."""

from collections.abc import Callable
from functools import partial
from typing import Literal

from opweld import opset
from opweld.formats.paddle.table import Blank, Item, translates
from opweld.ir import Value, check
from opweld.opset import sigmoid, swap_last, tanh
from opweld.opset.indexing import stack
from opweld.opset.recurrent import backward_in_time, recurrence
from opweld.opset.views import chunks, pick


def _gru(given: Value, recalled: Value, h: Value) -> list[Value]:
    ours, theirs = (chunks(y, -1, [h.shape[1]] * 3) for y in (given, recalled))
    reset, update = sigmoid(ours[0] + theirs[0]), sigmoid(ours[1] + theirs[1])
    new = tanh(ours[2] + reset * theirs[2])
    return [(h - new) * update + new]


def _lstm(given: Value, recalled: Value, h: Value, c: Value) -> list[Value]:
    entering, kept, new, shown = chunks(given + recalled, -1, [h.shape[1]] * 4)
    c = sigmoid(kept) * c + sigmoid(entering) * tanh(new)
    return [sigmoid(shown) * tanh(c), c]


# Each maps the projections of the input and of the output, and the states, to the next states.
_CELLS: dict[str, Callable[..., list[Value]]] = {
    "RNN_TANH": lambda given, recalled, h: [tanh(given + recalled)],
    "RNN_RELU": lambda given, recalled, h: [opset.relu(given + recalled)],
    "GRU": _gru,
    "LSTM": _lstm,
}


def _step(mode: str, w: Value, bias: Value, given: Value, *states: Value) -> list[Value]:
    return _CELLS[mode](given, states[0] @ swap_last(w) + bias, *states)


@translates("rnn")
def rnn(
    x: Value,
    states: list[Value],
    weights: list[Value],
    lengths: Value | None = None,
    dropout_state: Item | None = None,
    *,
    mode: Literal["RNN_TANH", "RNN_RELU", "GRU", "LSTM"],
    num_layers: int = 1,
    is_bidirec: bool = False,
    input_size: int = 0,
    hidden_size: int = 0,
    dropout_prob: float = 0,
    is_test: bool = True,
) -> tuple[Value, Item, list[Value]]:
    """`weights` has two matrices for each layer and direction, and after all those, two biases."""
    ways = 1 + is_bidirec
    count = num_layers * ways
    check(is_test or not dropout_prob, "it is in training mode, and has dropout")
    check(count > 0 and len(weights) == 4 * count, f"needs {4 * count} weights")
    check(len(states) == 1 + (mode == "LSTM"), f"cannot have {len(states)} states")
    check({each.rank for each in (x, *states)} == {3}, "its input and states need rank 3")
    check(not lengths or lengths.rank == 1, "the lengths must be a vector")
    finals = []
    for layer in range(num_layers):
        outputs = []
        for way in range(ways):
            number = layer * ways + way
            w, r, w_bias, r_bias = (
                weights[2 * (number + i) + j] for i in (0, count) for j in (0, 1)
            )
            check(
                w.rank == r.rank == 2 and w_bias.rank == r_bias.rank == 1, "a weight is misshapen"
            )
            projected = (backward_in_time(x, lengths) if way else x) @ swap_last(w) + w_bias
            initial = [pick(state, 0, number) for state in states]
            y, *final = recurrence(partial(_step, mode, r, r_bias), projected, initial, lengths)
            outputs.append(backward_in_time(y, lengths) if way else y)
            finals.append(final)
        x = opset.concat(*outputs, axis=-1) if is_bidirec else outputs[0]
    return x, Blank.UNSET, [stack(each, 0) for each in zip(*finals, strict=True)]
