"""`nn.RNN`, `nn.GRU` and `nn.LSTM`, as one loop for each layer and direction.

PyTorch's decompositions unroll the sequence, so each length would need a graph as long as itself.
They also leave out the dropout between layers.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false
from torch.nn import functional

_LIBRARY = torch.library.Library("opweld", "FRAGMENT")  # type: ignore[no-untyped-call]
_OPERANDS = "str kind, Tensor given, Tensor[] initial, Tensor[] weights"
_LIBRARY.define(f"recurrence({_OPERANDS}) -> Tensor[]")  # type: ignore[no-untyped-call]
_LIBRARY.define(  # type: ignore[no-untyped-call]
    f"recurrence_backward({_OPERANDS}, Tensor[] kept, Tensor[] grads) -> Tensor[]"
)


@torch.library.register_fake("opweld::recurrence", lib=_LIBRARY)  # type: ignore[untyped-decorator]
def _recurrence_type(kind: str, given: Tensor, initial: list[Tensor], _: Any) -> list[Tensor]:
    """The last states, the outputs, and what else the gradient needs."""
    h, shapes = initial[0], [tuple(x.shape) for x in initial]
    shapes += [(given.shape[0], *each) for each in (h.shape, given.shape[1:], *shapes[1:])]
    # Under autocast the states keep their dtype, but a plain RNN's is replaced at each step.
    return [given.new_empty(x, dtype=None if "rnn" in kind else h.dtype) for x in shapes]


@torch.library.register_fake("opweld::recurrence_backward", lib=_LIBRARY)  # type: ignore[untyped-decorator]
def _gradients_type(
    kind: str, given: Tensor, initial: list[Tensor], weights: list[Tensor], *_: Any
) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (given, *initial, *weights)]


class _Recurrence(torch.autograd.Function):
    """Takes the states and then the weights, and gives the last states and then the outputs."""

    @staticmethod
    def forward(context: Any, kind: str, count: int, given: Tensor, *rest: Tensor) -> Any:
        results = torch.ops.opweld.recurrence(kind, given, rest[:count], rest[count:])
        context.save_for_backward(given, *rest, *results[count:])
        context.kind, context.count = kind, count
        return tuple(results[: count + 1])

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> Any:
        (given, *rest), count = context.saved_tensors, context.count
        initial, weights, kept = rest[:count], rest[count : -count - 1], rest[-count - 1 :]
        operands = (context.kind, given, initial, weights, kept, grads)
        return None, None, *torch.ops.opweld.recurrence_backward(*operands)


def _uses_onednn() -> bool:
    return bool(torch._C._has_mkldnn and torch._C._get_mkldnn_enabled())


def _direction(
    kind: str, x: Tensor, states: list[Tensor], params: Sequence[Tensor], has_biases: bool
) -> tuple[Tensor, ...]:
    of_input, of_output, *rest = params
    given = functional.linear(x, of_input, rest.pop(0) if has_biases else None)
    rest = rest if has_biases else [of_output.new_zeros(of_output.shape[0]), *rest]
    if kind == "lstm" and len(rest) == 1 and _uses_onednn():  # which autocasts the states too
        states = [state.to(given.dtype) for state in states]
    return _Recurrence.apply(kind, len(states), given, *states, of_output, *rest)  # type: ignore[no-any-return, no-untyped-call]


def _layers(
    kind: str,
    input: Tensor,
    hx: Tensor | Sequence[Tensor],
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    x, initial = input.transpose(0, 1) if batch_first else input, hx if kind == "lstm" else [hx]
    if guard_or_false(x.shape[0] == 0):
        raise RuntimeError("a recurrent layer needs a sequence that is not empty")
    directions, finals = 1 + bidirectional, list[list[Tensor]]()
    each = len(params) // (num_layers * directions)
    for layer in range(num_layers):
        x, outputs = functional.dropout(x, dropout, train) if layer and dropout else x, []
        for backward in range(directions):
            i = len(finals)
            own, states = params[i * each : (i + 1) * each], [state[i] for state in initial]
            *last, y = _direction(kind, x.flip(0) if backward else x, states, own, has_biases)
            outputs.append(y.flip(0) if backward else y)
            finals.append(last)
        x = torch.cat(outputs, 2)
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*finals, strict=True))


def as_loops(kind: str, theirs: Callable[..., Any]) -> Callable[..., Any]:
    """`theirs` keeps packed sequences, other devices, and the transforms of `torch.func`."""

    def recurrent_layers(*arguments: Any, **named: Any) -> Any:
        is_padded = len(arguments) > 3 and isinstance(arguments[3], bool)
        fits = is_padded and arguments[0].is_cpu and arguments[0].is_floating_point()
        if fits and not torch._C._are_functorch_transforms_active():
            return _layers(kind, *arguments, **named)
        return theirs(*arguments, **named)

    return recurrent_layers


OPERATORS = {
    kind: getattr(torch.ops.aten, kind).input for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu")
}
CORRECTED = {
    theirs: as_loops(kind, theirs)
    for kind, op in OPERATORS.items()
    for theirs in (getattr(torch, kind), op)
}
