"""Running a partitioned graph: its native segments, and the nodes between them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from opweld.formats.aten.translator import example_of
from opweld.torch.native import Native


def is_gradient(node: Node) -> bool:
    """Whether an input of a backward graph is an incoming gradient."""
    return node.name.startswith("tangents") and "token" not in node.name


class Steps:
    """Takes its arguments as a list, which it empties, so that each is freed at its last use."""

    def __init__(self, graph: GraphModule, steps: Sequence[Node | Native]) -> None:
        self._boxed_call = True  # on the instance, where wrappers copy it from
        self._inputs = graph.graph.find_nodes(op="placeholder")
        self._gradients = list(filter(is_gradient, self._inputs))
        self._outputs = graph.graph.output_node()
        self._constants = {n: example_of(n) for n in graph.graph.find_nodes(op="get_attr")}
        working = [step for step in steps if isinstance(step, Native) or step.op == "call_function"]
        live, self._steps = set(self._outputs.all_input_nodes), []
        for step in reversed(working):
            reads = set(step.inputs if isinstance(step, Native) else step.all_input_nodes)
            self._steps.append((step, reads - live))
            live |= reads
        self._steps.reverse()

    def __call__(self, arguments: list[Any]) -> Any:
        values = dict(zip(self._inputs, arguments, strict=True)) | self._constants
        arguments.clear()
        for node in self._gradients:
            values[node] = _plain(values[node])
        for step, dead in self._steps:
            if isinstance(step, Native):
                values.update(
                    zip(step.results, step([values[x] for x in step.inputs]), strict=True)
                )
            else:
                values[step] = _call(step, values)
            for node in dead:
                del values[node]
        return map_arg(self._outputs.args[0], values.__getitem__)


def _plain(gradient: torch.Tensor | None) -> torch.Tensor | None:
    """Materialise a zero tensor or a lazy negation, which no guard rules out for a gradient."""
    if gradient is None:
        return None
    if gradient._is_zerotensor():
        return torch.zeros(gradient.shape, dtype=gradient.dtype, device=gradient.device)
    return gradient.resolve_neg()


def _call(node: Node, values: dict[Node, Any]) -> Any:
    target: Any = node.target
    if target in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default):
        target = torch.reshape  # a saved tensor's strides may differ from the traced ones
    if target is torch.ops.aten.view_as_real.default:  # tracing loses track of a lazy conjugate
        return target(values[node.all_input_nodes[0]].resolve_conj())
    return target(
        *map_arg(node.args, values.__getitem__), **map_arg(node.kwargs, values.__getitem__)
    )
