"""The `torch.compile` backend: Dynamo's graph, through AOTAutograd, to native programs."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch.fx import GraphModule

from opweld.errors import Error
from opweld.formats.aten.table import decompositions
from opweld.model import checked_rules
from opweld.torch.distances import as_autocast_has_it
from opweld.torch.partition import Role, partition
from opweld.torch.recomputing import divide
from opweld.torch.settings import Settings
from opweld.torch.steps import Steps


def backend(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """What `torch.compile(net, backend="opweld")` calls. docs/torch.md lists the options."""
    if mode not in (None, "default"):
        raise Error(f"the opweld backend has no mode {mode!r}")
    for name in (options or {}).keys() - Settings._fields:
        raise Error(
            f"the opweld backend has no option {name!r}; it has {', '.join(Settings._fields)}"
        )
    settings = Settings(**options or {})
    settings = settings._replace(rules=checked_rules(settings.rules))
    _keep_distances_whole(graph)
    compiled: Callable[..., Any] = aot_autograd(
        fw_compiler=partial(_compile, settings, Role.FORWARD),
        bw_compiler=partial(_compile, settings, Role.BACKWARD),
        inference_compiler=partial(_compile, settings, Role.INFERENCE),
        partition_fn=divide,
        decompositions=decompositions(),
        keep_inference_input_mutations=True,
    )(graph, example_inputs)
    return compiled


def _compile(settings: Settings, role: Role, graph: GraphModule, _: Sequence[Any]) -> Steps:
    return Steps(graph, partition(graph, role, settings))


def _whole_cdist(
    x1: torch.Tensor, x2: torch.Tensor, p: float = 2.0, compute_mode: object = None
) -> Any:
    return torch.ops.aten._cdist_forward(as_autocast_has_it(x1), as_autocast_has_it(x2), p, 2)


def _keep_distances_whole(graph: GraphModule) -> None:
    """AOTAutograd would turn p = 2 into an inexact matrix product."""
    spellings = (torch.cdist, torch._VF.cdist, torch.ops.aten.cdist, torch.ops.aten.cdist.default)  # type: ignore[attr-defined]
    for module in graph.modules():
        if isinstance(module, GraphModule):
            found = [
                node for node in module.graph.nodes if any(node.target is x for x in spellings)
            ]
            for node in found:
                node.target = _whole_cdist
            if found:
                module.recompile()
