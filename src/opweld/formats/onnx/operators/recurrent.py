"""RNN, GRU and LSTM. The inputs of all steps go through one product, before the loop."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from opweld import opset
from opweld.dtypes import i64
from opweld.errors import Unsupported
from opweld.formats.common.table import takes_attributes
from opweld.formats.onnx.table import translates
from opweld.ir import Value, check
from opweld.ir.sizes import greatest
from opweld.opset import literal, swap_last, where
from opweld.opset.activations import elu, leaky_relu, selu, softplus, softsign
from opweld.opset.elementwise import clipped
from opweld.opset.indexing import filled, stack
from opweld.opset.recurrent import backward_in_time, recurrence
from opweld.opset.views import chunks, moved_axis, pick, provided

Activation = Callable[[Value], Value]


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


class _Direction(NamedTuple):
    """What one step of one direction works with. `weights` and `bias` are the recurrent ones."""

    number: int
    weights: Value
    bias: Value
    activations: Sequence[Activation]
    clip: Activation

    def recurrent(self, h: Value) -> Value:
        return h @ swap_last(self.weights) + self.bias

    def gates(self, joined: Value, count: int) -> list[Value]:
        return chunks(joined, -1, [self.weights.shape[1]] * count)


@takes_attributes
def _run(
    cell: Callable[..., list[Value]],
    usual: Sequence[str],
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
    **unknown: object,
) -> list[Value]:
    """`cell(direction, projected input, *states)` gives the next states, with the output first."""
    for name in unknown:
        raise Unsupported(f"the attribute {name} is not supported")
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
    results = []
    for number, back in enumerate(backward):
        biases = pick(bias, 0, number) if bias else filled((2 * width,), 0, x.dtype)
        input_bias, recurrent_bias = chunks(biases, 0, [width, width])
        own = functions[number * len(usual) :][: len(usual)]
        way = _Direction(
            number,
            pick(r, 0, number),
            recurrent_bias,
            own,
            lambda y: y if clip is None else clipped(y, -clip, clip),
        )
        initial = [
            pick(s, layout, number) if s else filled((batch, hidden), 0, x.dtype) for s in states
        ]
        projected = (backward_in_time(x, lengths) if back else x) @ swap_last(
            pick(w, 0, number)
        ) + input_bias
        y, *final = recurrence(partial(cell, way), projected, initial, lengths)
        if lengths:  # an empty sequence ends in zeros, not in its first state
            is_empty = opset.unsqueeze(opset.less_equal(lengths, 0), [1])
            final = [where(is_empty, literal(0, x.dtype), state) for state in final]
        results.append([backward_in_time(y, lengths) if back else y, *final])
    outputs, *lasts = zip(*results, strict=True)
    return [
        moved_axis(stack(outputs, 1), 2, 2 - 2 * layout),
        *(stack(s, layout) for s in lasts),
    ]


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
    def cell(way: _Direction, given: Value, h: Value) -> list[Value]:
        return [way.activations[0](way.clip(given + way.recurrent(h)))]

    return _run(cell, ["Tanh"], [x, w, r, bias, lengths], [h], **attributes)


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
    def cell(way: _Direction, given: Value, h: Value) -> list[Value]:
        (f, g), hidden, (to_update, to_reset, to_new) = (
            way.activations,
            h.shape[1],
            way.gates(given, 3),
        )
        parts = zip(
            *(chunks(y, 0, [2 * hidden, hidden]) for y in (way.weights, way.bias)), strict=True
        )
        gating, renewing = (way._replace(weights=weights, bias=bias) for weights, bias in parts)
        from_update, from_reset = way.gates(gating.recurrent(h), 2)
        update, reset = f(way.clip(to_update + from_update)), f(way.clip(to_reset + from_reset))
        recalled = (
            reset * renewing.recurrent(h) if linear_before_reset else renewing.recurrent(reset * h)
        )
        return [(1 - update) * g(way.clip(to_new + recalled)) + update * h]

    return _run(cell, ["Sigmoid", "Tanh"], [x, w, r, bias, lengths], [h], **attributes)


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
    def cell(way: _Direction, given: Value, h: Value, c: Value) -> list[Value]:
        (f, g, squash), gates = way.activations, way.gates(given + way.recurrent(h), 4)

        def gate(place: int, memory: Value) -> Value:
            if peepholes is None:
                return f(way.clip(gates[place]))
            return f(
                way.clip(
                    gates[place] + way.gates(pick(peepholes, 0, way.number), 3)[place] * memory
                )
            )

        entering = gate(0, c)
        c = (1 - entering if input_forget else gate(2, c)) * c + entering * g(way.clip(gates[3]))
        return [gate(1, c) * squash(c), c]

    return _run(cell, ["Sigmoid", "Tanh", "Tanh"], [x, w, r, bias, lengths], [h, c], **attributes)
