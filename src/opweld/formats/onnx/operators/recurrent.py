"""RNN, GRU and LSTM."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from opweld import opset
from opweld.dtypes import i64
from opweld.errors import Unsupported
from opweld.formats.common.table import takes_attributes
from opweld.formats.onnx.table import translates
from opweld.ir import Value, check
from opweld.ir.sizes import greatest
from opweld.opset import literal, where
from opweld.opset.activations import elu, leaky_relu, selu, softplus, softsign
from opweld.opset.elementwise import clipped
from opweld.opset.indexing import filled
from opweld.opset.recurrent import (
    Activation,
    Cell,
    Projection,
    gru_cell,
    lstm_cell,
    recurrent_layer,
    rnn_cell,
)
from opweld.opset.views import chunks, moved_axis, pick, provided

# Each with the defaults of the parameters that it takes: alpha, and then beta or gamma.
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[float, ...]]] = {
    "relu": (opset.relu, ()),
    "tanh": (opset.tanh, ()),
    "sigmoid": (opset.sigmoid, ()),
    "softsign": (softsign, ()),
    "softplus": (softplus, ()),
    "affine": (lambda x, a, b: x * a + b, (1, 0)),
    "scaledtanh": (lambda x, a, b: opset.tanh(x * b) * a, (1, 1)),
    "hardsigmoid": (lambda x, a, b: opset.hard_sigmoid(x, slope=a, offset=b), (0.2, 0.5)),
    "leakyrelu": (leaky_relu, (0.01,)),
    "thresholdedrelu": (lambda x, a: where(opset.less(a, x), x, literal(0, x.dtype)), (1,)),
    "elu": (partial(elu, by_expm1=True), (1,)),
    "celu": (lambda x, a: elu(x / a, 1, by_expm1=True) * a, (1,)),
    "selu": (partial(selu, by_expm1=True), (1.67326324, 1.05070099)),
    "parametricsoftplus": (lambda x, a, b: softplus(x * b) * a, (1, 1)),
}


def activation_named(name: str, parameters: Sequence[Iterator[float]]) -> Activation:
    if name.lower() not in _ACTIVATIONS:
        raise Unsupported(f"the activation {name} is not supported")
    function, defaults = _ACTIVATIONS[name.lower()]
    numbers = [next(given, default) for given, default in zip(parameters, defaults, strict=False)]
    return lambda x: function(x, *numbers)


def _with_clip(activation: Activation, limit: float) -> Activation:
    return lambda x: activation(clipped(x, -limit, limit))


@takes_attributes
def _run(
    cell_for: Callable[[int], Cell],
    usual: Sequence[str],
    standard: Mapping[str, str],
    operands: Sequence[Value | None],
    states: Sequence[Value | None],
    *,
    hidden_size: int = 0,
    direction: str = "forward",
    layout: int = 0,
    clip: float | None = None,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
) -> list[Value]:
    """`cell_for` gives the cell of a direction, from its number. `usual` are its activations.

    `standard` has the gates of the standard cell that it is with certain activations.
    """
    x, w, r, bias, lengths = operands
    assert x and w and r
    backward = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}.get(
        direction, []
    )
    check(backward and (x.rank, w.rank, r.rank) == (3, 3, 3), "needs a direction and rank 3")
    check(layout in (0, 1), f"there is no layout {layout}")
    check(not bias or bias.rank == 2, "needs a bias of rank 2")
    check(all(state.rank == 3 for state in states if state), "needs states of rank 3")
    x = moved_axis(x, layout, 0)
    (steps, batch, _), (_, width, hidden) = x.shape, r.shape
    names, parameters = activations or [*usual] * 2, [iter(activation_alpha), iter(activation_beta)]
    check(len(names) >= len(usual) * len(backward), "has too few activations")
    functions = [activation_named(name, parameters) for name in names]
    if lengths:
        longest = opset.size_of(
            opset.reshape(opset.reduce_max(opset.as_dtype(lengths, i64), axes=(0,)), shape=())
        )
        x = provided(x, margin=steps - greatest(longest, 0), otherwise="a length is past the end")
    ways, cells = len(backward), []
    for number in range(ways):
        own = functions[number * len(usual) :][: len(usual)]
        if clip is not None:  # an LSTM's third activation is of its state, which is not clipped
            own[:2] = [_with_clip(function, clip) for function in own[:2]]
        cells.append(partial(cell_for(number), activations=own))
    spelt = {" ".join(names[way * len(usual) :][: len(usual)]).lower() for way in range(ways)}
    gates = standard.get(spelt.pop()) if clip is None and len(spelt) == 1 else None
    input_bias, recurrent_bias = chunks(
        bias or filled((ways, 2 * width), 0, x.dtype), 1, [width] * 2
    )
    projections = Projection(w, input_bias), Projection(r, recurrent_bias)
    initial = [
        moved_axis(s, layout, 0) if s else filled((ways, batch, hidden), 0, x.dtype) for s in states
    ]
    y, *final = recurrent_layer(gates or cells, x, initial, projections, lengths, backward)
    if lengths:  # an empty sequence ends in zeros, not in its first state
        is_empty = opset.unsqueeze(opset.less_equal(lengths, 0), [1])
        final = [where(is_empty, literal(0, x.dtype), state) for state in final]
    return [moved_axis(y, 1, 2 - 2 * layout), *(moved_axis(s, 0, layout) for s in final)]


@translates("RNN")
def rnn(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    **attributes: Any,
) -> list[Value]:
    standard = {"tanh": "t", "relu": "p"}
    return _run(lambda _: rnn_cell, ["Tanh"], standard, [x, w, r, bias, lengths], [h], **attributes)


@translates("GRU")
def gru(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> list[Value]:
    cell = partial(gru_cell, order="zrn", resets_first=not linear_before_reset)
    standard = {"sigmoid tanh": "zrn"} if linear_before_reset else {}
    return _run(
        lambda _: cell, ["Sigmoid", "Tanh"], standard, [x, w, r, bias, lengths], [h], **attributes
    )


@translates("LSTM")
def lstm(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    c: Value | None = None,
    peepholes: Value | None = None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> list[Value]:
    def cell_for(number: int) -> Cell:
        peeps = peepholes and pick(peepholes, 0, number)
        return partial(lstm_cell, order="iofc", peepholes=peeps, coupled=bool(input_forget))

    standard = {} if peepholes or input_forget else {"sigmoid tanh tanh": "iofc"}
    return _run(
        cell_for,
        ["Sigmoid", "Tanh", "Tanh"],
        standard,
        [x, w, r, bias, lengths],
        [h, c],
        **attributes,
    )
