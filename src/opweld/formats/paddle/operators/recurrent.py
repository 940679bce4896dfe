"""The `rnn` operator: stacked SimpleRNN, GRU and LSTM layers."""

from functools import partial
from typing import Literal

from opweld import opset
from opweld.formats.paddle.table import Blank, Item, translates
from opweld.ir import Value, check
from opweld.opset.indexing import stack
from opweld.opset.recurrent import Cell, Projection, gru_cell, lstm_cell, recurrent_layer, rnn_cell
from opweld.opset.views import pick

_CELLS: dict[str, Cell] = {
    "RNN_TANH": partial(rnn_cell, activations=[opset.tanh]),
    "RNN_RELU": partial(rnn_cell, activations=[opset.relu]),
    "GRU": partial(gru_cell, order="rzn"),
    "LSTM": partial(lstm_cell, order="ifco"),
}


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
            projections = Projection(w, w_bias), Projection(r, r_bias)
            initial = [pick(state, 0, number) for state in states]
            y, *final = recurrent_layer(
                _CELLS[mode], x, initial, projections, lengths, backward=bool(way)
            )
            outputs.append(y)
            finals.append(final)
        x = opset.concat(*outputs, axis=-1) if is_bidirec else outputs[0]
    return x, Blank.UNSET, [stack(each, 0) for each in zip(*finals, strict=True)]
