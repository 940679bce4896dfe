"""Recomputation: choosing the activations that the backward pass recomputes instead of saving.

We choose large tensors that a few cheap steps compute from tensors that are saved anyway. No
recomputed tensor is computed from another, so each costs at most one more pass over memory.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch._functorch.partitioners import default_partition, has_recomputable_ops
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from opweld.torch.partition import byte_count, owner
from opweld.torch.segment import is_view

aten = torch.ops.aten
_LARGE = 1 << 20  # bytes
_NEGLIGIBLE = 16  # a tensor this many times smaller is worth saving in a large one's place


def divide(joint: GraphModule, inputs: Any, **options: Any) -> tuple[GraphModule, GraphModule]:
    """Split into forward and backward. With checkpoints or side effects, add no recomputation."""
    calls = (node for node in joint.graph.nodes if node.op == "call_function")
    has_effects = any(
        node.target is not aten.copy_.default and node.is_impure(impure_random=False)
        for node in calls
    )
    if not (has_effects or has_recomputable_ops(joint)):
        for node in _to_recompute(joint, options.get("static_lifetime_input_indices") or []):
            node.meta.update(recompute=CheckpointPolicy.MUST_RECOMPUTE, ac_graph_id=0)
    return default_partition(joint, inputs, **options)


def _is_cheap(node: Node) -> bool:
    if node.target is operator.getitem:
        return node.all_input_nodes[0].target is aten.native_layer_norm.default
    tags = getattr(node.target, "tags", ())
    is_pointwise = torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
    return is_pointwise or is_view(node) or node.target is aten.native_layer_norm.default


def _to_recompute(joint: GraphModule, static: Sequence[int]) -> set[Node]:
    nodes = list(joint.graph.nodes)
    forward = {node for node in nodes if node.meta.get("partitioner_tag") == "is_forward"}
    backward = [node for node in nodes if node.op == "call_function" and node not in forward]
    saved = {owner(x) for node in backward for x in node.all_input_nodes}
    returned = set(map(owner, joint.graph.output_node().all_input_nodes))
    inputs = joint.graph.find_nodes(op="placeholder")
    written = {node.args[0] for node in nodes if node.target is aten.copy_.default}
    results = joint.graph.output_node().meta.get("desc", ())
    learnt = {getattr(result, "grad_of", None) for result in results}
    weights = {inputs[i] for i in static if inputs[i].meta.get("desc", i) in learnt}
    at_hand, dropped, chosen = (saved | weights) - written, set[Node](), set[Node]()

    def chain_to(last: Node) -> set[Node]:
        chain, pending = set[Node](), [last]
        while pending:
            if not _is_cheap(node := pending.pop()) or owner(node) in dropped:
                return set()
            chain.add(node)
            for x in set(node.all_input_nodes) - chain:
                is_kept = owner(x) in at_hand and owner(x) not in dropped
                is_small = x.op != "placeholder" and byte_count(x) * _NEGLIGIBLE < byte_count(last)
                if node.target is operator.getitem or not (is_kept or is_small):
                    pending.append(x)
        return chain

    for node in nodes:
        is_candidate = node in forward and node in saved and node not in returned
        if is_candidate and byte_count(node) >= _LARGE and (chain := chain_to(node)):
            dropped.add(node)
            chosen |= chain
    return chosen | {node for node in forward if owner(node) in dropped}
