"""Layers that can be quantised: applying a choice of them, and finding which matter most."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from opweld import opset
from opweld.dtypes import Array, i64
from opweld.ir import Module, Operation, TensorType, Value
from opweld.model import Model
from opweld.opset.folding import FoldingBuilder
from opweld.passes.portable.simplify import simplify
from opweld.quantisation.deviation import Judge, worst
from opweld.quantisation.samples import Feeds
from opweld.rewrite.log import Log

_SWITCH = "opweld_quantised_layer"
_MOST_CALLS = 8  # that each layer is ranked on


@dataclass(frozen=True, eq=False)
class Layer:
    """A chain of operations in the float module, and how to build its result quantised.

    `build` is given the same operations in a copy of the module. A layer without a `form`
    has no weights, and only follows the layers before it.
    """

    name: str
    form: str
    ops: Sequence[Operation]
    build: Callable[..., Value]


def name_of(op: Operation) -> str:
    return next(reversed(op.location.nodes), op.results[0].name or op.name)


def applied(module: Module, layers: Sequence[Layer], *, switched: bool = False) -> Module:
    """A copy of the module, with these layers quantised.

    If it is `switched`, it takes one more input: the index of the only layer to quantise.
    """
    copies: dict[Value, Value] = {}
    body = module.body.clone(copies)
    switch = Value(TensorType(i64, ()), body, _SWITCH)
    body.arguments += (switch,) * switched
    for index, layer in sorted(enumerate(layers), key=lambda each: each[1].ops[-1].position):
        ops = [op for each in layer.ops if (op := copies[each.result].producer)]
        exact, build = ops[-1].result, partial(layer.build, *ops)
        uses = list(exact.uses)
        assert ops[-1].next is not None
        with FoldingBuilder.at(ops[-1].next):
            new = _either(opset.equal(switch, index), build, exact) if switched else build()
        new.name = new.name or exact.name
        for user, place in uses:
            user.set_operand(place, new)
    simplify(changed := Module(body, module.output_names), Log())
    return changed


def _either(condition: Value, build: Callable[[], Value], otherwise: Value) -> Value:
    return opset.branch(condition, lambda: [build()], lambda: [otherwise])[0]


def sensitivities(
    module: Module, layers: Sequence[Layer], judge: Judge, compiled: Callable[[Module], Model]
) -> dict[Layer, float]:
    """The error that each layer causes alone. One program, with a switch, measures them all."""
    model = compiled(applied(module, layers, switched=True))

    def run(index: int, feeds: Feeds) -> dict[str, Array]:
        return model.run({**feeds, _SWITCH: np.array(index, np.int64)})

    return {
        layer: worst(judge.deviations(partial(run, index), _MOST_CALLS))
        for index, layer in enumerate(layers)
    }
