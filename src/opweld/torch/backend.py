"""The `torch.compile` backend: Dynamo's graph, through AOTAutograd, to native programs."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import TorchDynamoException
from torch._functorch import config
from torch.fx import GraphModule

from opweld.errors import Error
from opweld.formats.aten.composites import correct_composites
from opweld.formats.aten.table import decompositions
from opweld.model.loader import checked_rules
from opweld.torch.distances import as_autocast_has_it
from opweld.torch.memory import (
    changed_storages,
    examples_of,
    graphs_in,
    guard_offsets,
    name_of,
    storage_of,
    untraceable,
)
from opweld.torch.overlap import Overlap, apart
from opweld.torch.partition import Role, Settings, fall_back, partition, warn_once
from opweld.torch.recomputing import divide
from opweld.torch.returned import view_the_inputs
from opweld.torch.steps import Steps
from opweld.torch.strides import keep_strides
from opweld.torch.unused import (
    Backward,
    has_heads,
    keep_missing_gradients,
    needs_zeros,
    note_sources,
)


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
    storages = changed_storages(graph)
    if reason := untraceable(graph, storages) or _autocast_in_control_flow(graph):
        return _in_eager(graph, reason, settings)
    if (zeros := needs_zeros(graph)) and has_heads(graph):
        return _in_eager(graph, f"some results may go unused, and {zeros}", settings)
    guard_offsets(graph)
    keep_strides(graph, storages)
    correct_composites(graph)
    compiler = _Compiler(settings)
    try:
        compiled = compiler(graph, apart(graph, example_inputs))
    except (RuntimeError, ValueError, AssertionError) as error:
        # Dynamo has already run these operations, so the failure is in tracing in-place changes.
        if compiler.has_traced or isinstance(error, TorchDynamoException) or not storages:
            raise
        reason = str(error).partition("\n")[0]
        return _in_eager(graph, f"PyTorch cannot trace its changes: {reason}", settings)
    examples = examples_of(graph.graph.find_nodes(op="placeholder"))
    if len(compiler.changes) == len(examples):
        changed = {i for i, changes in enumerate(compiler.changes) if changes}
    else:  # AOTAutograd has flattened tensor subclasses, so its indices are not ours
        changed = {i for i, x in enumerate(examples) if storage_of(x) in storages}
    unseen = {storage_of(examples[i]) for i in changed} - storages - {None}  # as by batch_norm
    if reason := compiler.refusal or untraceable(graph, unseen):
        return _in_eager(graph, reason, settings)
    if compiler.learns and not zeros:
        learnt = [i for i in changed if example_inputs[i].requires_grad]
        compiled = _keeping_missing_gradients(compiled, learnt)
    return _unless_overlapping(compiled, graph, Overlap(examples, changed)) if changed else compiled


class _Compiler:
    """Compiles what AOTAutograd hands over, and notes what the forward graph does."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.changes: list[bool] = []  # for each input
        self.has_traced = self.learns = False
        self.refusal: str | None = None

    def __call__(self, graph: GraphModule, inputs: Sequence[Any]) -> Any:
        with config.patch(backward_pass_autocast=_backward_autocast()):
            return aot_autograd(
                fw_compiler=partial(self.forward, Role.FORWARD),
                bw_compiler=self.backward,
                inference_compiler=partial(self.forward, Role.INFERENCE),
                partition_fn=_divide,
                decompositions=decompositions(),
                keep_inference_input_mutations=True,
            )(graph, inputs)

    def forward(self, role: Role, graph: GraphModule, _: Sequence[Any]) -> Steps:
        self.has_traced, self.learns = True, role is Role.FORWARD
        if context := torch._guards.TracingContext.try_get():
            self._correct(graph, context.fw_metadata)
        return self._steps(role, graph)

    def _correct(self, graph: GraphModule, metadata: Any) -> None:
        self.changes = [info.mutates_data for info in metadata.input_info]
        if metadata.bw_donated_idxs:  # we never overwrite a saved tensor, so retain_graph is safe
            metadata.bw_donated_idxs.clear()
        if any(info.mutates_data and info.mutates_metadata for info in metadata.input_info):
            self.refusal = "it changes both the elements and the shape of an input"
        elif not view_the_inputs(graph, metadata, has_backward=self.learns):
            self.refusal = "it returns a view that PyTorch would not take again from its input"

    def backward(self, graph: GraphModule, _: Sequence[Any]) -> Backward:
        return Backward(graph, partial(self._steps, Role.BACKWARD))

    def _steps(self, role: Role, graph: GraphModule) -> Steps:
        return Steps(graph, partition(graph, role, self._settings))


def _divide(joint: GraphModule, inputs: Any, **options: Any) -> tuple[GraphModule, GraphModule]:
    note_sources(joint)
    return divide(joint, inputs, **options)


def _backward_autocast() -> Any:
    """Eager runs the backward pass outside autocast, but by default it is traced inside."""
    chosen = config.backward_pass_autocast
    return "off" if chosen == "same_as_forward" else chosen


def _autocast_in_control_flow(graph: GraphModule) -> str | None:
    """PyTorch traces a branch or loop body a second time, and then loses its autocast regions."""
    for name, module in graph.named_modules():
        is_inside = re.search(r"cond_(true|false|fn)|body_fn|combine_fn|map_body", name)
        if is_inside and "_enter_autocast" in map(name_of, module.graph.nodes):
            return "it changes autocast inside control flow"
    return None


def _in_eager(graph: GraphModule, reason: str, settings: Settings) -> Callable[..., Any]:
    fall_back("a graph", reason, settings)
    return graph.forward


def _keeping_missing_gradients(
    compiled: Callable[..., Any], changed: list[int]
) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        since = torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]
        results = compiled(*arguments)
        keep_missing_gradients([*(arguments[i] for i in changed), *results], since)
        return results

    return call


def _unless_overlapping(
    compiled: Callable[..., Any], graph: GraphModule, overlap: Overlap
) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        if not overlap(arguments):
            return compiled(*arguments)
        warn_once("a call", "an input that it changes overlaps itself or another")
        return graph.forward(*arguments)

    return call


def _whole_cdist(
    x1: torch.Tensor, x2: torch.Tensor, p: float = 2.0, compute_mode: object = None
) -> Any:
    return torch.ops.aten._cdist_forward(as_autocast_has_it(x1), as_autocast_has_it(x2), p, 2)


def _keep_distances_whole(graph: GraphModule) -> None:
    """AOTAutograd would turn p = 2 into an inexact matrix product."""
    spellings = (torch.cdist, torch._VF.cdist, torch.ops.aten.cdist, torch.ops.aten.cdist.default)  # type: ignore[attr-defined]
    for module in graphs_in(graph):
        found = [node for node in module.graph.nodes if any(node.target is x for x in spellings)]
        for node in found:
            node.target = _whole_cdist
        if found:
            module.recompile()
