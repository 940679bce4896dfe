"""The two operators that `formats/aten/recurrent.py` makes of an RNN, GRU or LSTM."""

from collections.abc import Sequence

from opweld.formats.aten.table import Out, translates, widened
from opweld.ir import Value
from opweld.opset.recurrent import Projection
from opweld.opset.recurrent_training import Recurrence

_GATES = {"rnn_tanh": "t", "rnn_relu": "p", "gru": "rzn", "lstm": "ifco"}


def _layer(kind: str, weights: Sequence[Value]) -> Recurrence:
    matrix, bias, *narrowing = map(widened, weights)
    return Recurrence(_GATES[kind], Projection(matrix, bias), *narrowing)


@translates("opweld.recurrence")
def recurrence(
    out: Out, kind: str, given: Value, initial: list[Value], weights: list[Value]
) -> list[Value | None]:
    keeps = any(user.users and user.args[1] > len(initial) for user in out.node.users)  # type: ignore[operator]
    states = list(map(widened, initial))
    last, stacks = _layer(kind, weights).forward(widened(given), states, keeps=keeps)
    return [*last, *stacks, *[None] * (0 if keeps else len(initial))]


@translates("opweld.recurrence_backward")
def recurrence_backward(
    out: Out,
    kind: str,
    given: Value,
    initial: list[Value],
    weights: list[Value],
    kept: list[Value],
    grads: list[Value],
) -> list[Value]:
    *d_last, d_outputs = map(widened, grads)
    return _layer(kind, weights).backward(
        widened(given), widened(initial[0]), list(map(widened, kept)), d_outputs, d_last
    )
