"""Results that are views of an input.

If the graph changes the input, AOTAutograd views its new value. It may then apply that view's
strides and offset to the input itself, whose layout can differ. So we view the input instead.
"""

from typing import Any

from torch._functorch._aot_autograd.schemas import OutputType
from torch.fx import GraphModule, Node

from opweld.torch.memory import repeats_elements
from opweld.torch.segment import aten, is_view


def view_the_inputs(graph: GraphModule, metadata: Any, *, has_backward: bool) -> bool:
    """Rewrite a forward graph's results to view its inputs. Returns False if one cannot."""
    output, tokens = graph.graph.output_node(), len(metadata.tokens)
    results: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    inputs = graph.graph.find_nodes(op="placeholder")[tokens:]
    copies = graph.graph.find_nodes(op="call_function", target=aten.copy_.default)
    returned = metadata.mutated_inp_runtime_indices  # AOTAutograd copies these in itself
    changed = dict(zip(results[tokens:], (inputs[i] for i in returned), strict=False))
    changed |= {new: node.args[0] for node in copies for new in (node, node.args[1])}
    bases = changed | {x: x for x in inputs}

    def detached(node: Node) -> Node:
        twin = graph.graph.call_function(aten.detach.default, (node,))
        twin.meta["val"] = node.meta["val"]
        return twin

    def view_of(node: Node, bases: dict[Node, Node]) -> Node | None:
        if node in bases:  # detach it, or the view would be rebuilt from the input's own base
            return detached(bases[node])
        if not is_view(node) or not (source := view_of(viewed := node.all_input_nodes[0], bases)):
            return None
        return graph.graph.node_copy(node, lambda x: source if x is viewed else x)

    with graph.graph.inserting_before(output):
        for place, info in enumerate(metadata.output_info, tokens + len(returned)):
            if not isinstance(result := results[place], Node):
                continue
            if info.output_type is OutputType.alias_of_input:
                if _needs_more_than_strides(result, inputs[info.base_idx], info, has_backward):
                    return False
                view = view_of(result, bases)
                if not view and metadata.input_info[info.base_idx].mutates_data:
                    return False
                results[place] = view or result
            elif info.output_type is OutputType.non_alias and (view := view_of(result, changed)):
                results[place] = detached(view)  # a piece of a split, not marked as a view
    output.args = (tuple(results),)
    return True


def _needs_more_than_strides(view: Node, base: Node, info: Any, has_backward: bool) -> bool:
    """AOTAutograd rebuilds a view with symbolic bounds by `as_strided`, in its base's dtype."""
    steps, dtypes = info.view_meta_sequence, {x.meta["val"].dtype for x in (view, base)}
    if steps and not any(step.has_symbolic_inputs for step in steps.sequence):
        return False
    if info.requires_grad and not has_backward and repeats_elements(base.meta["val"]):
        return True  # the gradient would be spread over the repeated elements
    return len(dtypes) > 1 and not any(each.is_complex for each in dtypes)
