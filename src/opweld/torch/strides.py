"""Keeping a tensor's strides when the graph changes it in place.

AOTAutograd traces `x.tril_()` as `x = x.tril()`, and x then has that result's strides. They decide
whether a later `reshape` or `contiguous` copies, and so where a later write lands. Only `copy_` is
traced with its target's strides, so we change a clone, and copy that back. Neither costs anything
in a native program.
"""

import operator
from collections.abc import Collection, Sequence
from functools import cache

import torch
from torch._prims_common import is_contiguous_or_false, is_non_overlapping_and_dense_or_false
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from opweld.torch.memory import AUGMENTED, examples_of, graphs_in, name_of, storage_of, written_by

_MAY_COPY = {"contiguous", "flatten", "ravel", "reshape", "reshape_as"}


@cache
def _has_tag(name: str, tag: torch.Tag) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    return packet is not None and any(tag in getattr(packet, x).tags for x in packet.overloads())


def _keeps_strides(node: Node, target: torch.Tensor, operands: Sequence[torch.Tensor]) -> bool:
    name = name_of(node).removeprefix("_foreach_")
    if name in ("copy_", "requires_grad_") or _has_tag(name, torch.Tag.inplace_view):
        return True
    if not is_non_overlapping_and_dense_or_false(target):
        return False
    if node.target is operator.setitem:
        return True
    if all(map(is_contiguous_or_false, operands)):
        return True
    is_pointwise = name in AUGMENTED or _has_tag(name.rstrip("_"), torch.Tag.pointwise)
    lie_alike = all(_same(x.stride(), target.stride()) for x in operands if x.ndim)
    return is_pointwise and lie_alike and name != "masked_fill_"


def _same(a: Sequence[int], b: Sequence[int]) -> bool:
    return len(a) == len(b) and statically_known_true(sym_eq(tuple(a), tuple(b)))


def keep_strides(graph: GraphModule, changed: Collection[int | None]) -> None:
    """Rewrite Dynamo's graph, in which the `changed` storages are written."""
    for module in graphs_in(graph):
        nodes = list(module.graph.nodes)
        for node in nodes:
            _write_by_copying(node)
            if name_of(node) in _MAY_COPY and node.all_input_nodes:
                source, result = map(storage_of, examples_of([node.all_input_nodes[0], node]))
                if source in changed:
                    _pin_aliasing(node, is_view=source == result)
        if len(module.graph.nodes) > len(nodes):
            module.recompile()


def _pin_aliasing(node: Node, *, is_view: bool) -> None:
    """Hold a node to eager's choice between a view and a copy.

    AOTAutograd clones an input that needs a gradient. The clone is dense, so the choice may differ.
    """
    with node.graph.inserting_after(node):
        pinned = node.graph.call_function(_aliased, (node, node.all_input_nodes[0], is_view))
    node.replace_all_uses_with(pinned, lambda user: user is not pinned, propagate_meta=True)


def _aliased(result: torch.Tensor, source: torch.Tensor, is_view: bool) -> torch.Tensor:
    if is_view == (storage_of(result) == storage_of(source)):
        return result
    if is_view:
        raise RuntimeError("a view of a changed tensor became a copy")
    return result.clone()


def _writes(node: Node) -> list[tuple[Node, list[Node]]]:
    """Each operand that a node changes, with the operands that its new value is computed from."""
    targets = written_by(node)
    if not (targets and name_of(node).startswith("_foreach_")):
        return [(target, node.all_input_nodes) for target in dict.fromkeys(targets)]
    lists = [x for x in node.args if isinstance(x, list | tuple) and len(x) == len(targets)]
    rows = ([x for x in row if isinstance(x, Node)] for row in zip(*lists, strict=True))
    return list(dict(zip(targets, rows, strict=True)).items())


def _write_by_copying(node: Node) -> None:
    graph = node.graph
    for target, operands in _writes(node):
        example, result = examples_of([target, node])
        is_returned_in_tuple = node.users and result is not example
        tensors = list(filter(storage_of, examples_of(operands)))
        if (
            not storage_of(example)
            or is_returned_in_tuple
            or _keeps_strides(node, example, tensors)
        ):
            continue
        with graph.inserting_before(node):
            clone = graph.call_method("clone", (target,))
        node.replace_all_uses_with(target)
        node.replace_input_with(target, clone)
        with graph.inserting_after(node):
            graph.call_method("copy_", (target, clone))
