"""The `rnn` operator: stacked SimpleRNN, GRU and LSTM layers."""

from typing import Literal

from opweld import opset
from opweld.formats.paddle.table import Blank, Item, translates
from opweld.ir import Value, check
from opweld.opset.indexing import stack
from opweld.opset.recurrent import Projection, recurrent_layer

_GATES = {"RNN_TANH": "t", "RNN_RELU": "p", "GRU": "rzn", "LSTM": "ifco"}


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
    for first in range(0, count, ways):
        w, r, w_bias, r_bias = (
            stack(weights[2 * (first + i) + j :: 2][:ways], 0) for i in (0, count) for j in (0, 1)
        )
        check(w.rank == r.rank == 3 and w_bias.rank == r_bias.rank == 2, "a weight is misshapen")
        projections = Projection(w, w_bias), Projection(r, r_bias)
        initial = [opset.narrow(state, axis=0, start=first, count=ways) for state in states]
        backward = [False, True][:ways]
        y, *final = recurrent_layer(_GATES[mode], x, initial, projections, lengths, backward)
        x = opset.reshape(y, shape=(*y.shape[:2], ways * y.shape[3]))
        finals.append(final)
    return x, Blank.UNSET, [opset.concat(*each, axis=0) for each in zip(*finals, strict=True)]
