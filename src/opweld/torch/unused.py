"""The backward pass when the loss does not use every result.

AOTAutograd gives an unused result a gradient of zeros. Parameters that feed only that result then
get zeros where eager leaves None, and an infinite derivative turns the zeros into NaN for all.
So we ask autograd for None, and recompile the backward graph without what depends only on it.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves

from opweld.formats.aten.sizes import expression
from opweld.formats.aten.translator import example_of
from opweld.torch.memory import examples_of, name_of
from opweld.torch.steps import Steps, is_gradient

aten = torch.ops.aten
_MOST_VARIANTS = 64


def keep_missing_gradients(tensors: Iterable[Any], since: int) -> None:
    """Tell autograd not to fill in zeros for the call that gave or changed these tensors.

    `since` is autograd's sequence number before that call. Its node may be behind views or copies.
    """
    pending = [x.grad_fn for x in tensors if isinstance(x, torch.Tensor)]
    while pending:
        node: Any = pending.pop()
        if node is None or node._sequence_nr() < since:
            continue
        if function := getattr(node, "_forward_cls", None):
            if getattr(function, "maybe_subclass_metadata", True) is None:
                node.set_materialize_grads(False)
            return
        pending += [following for following, _ in node.next_functions]


def needs_zeros(graph: GraphModule) -> str | None:
    """Why the backward pass of Dynamo's graph cannot leave out a missing gradient, if it cannot."""
    edges = [*graph.graph.find_nodes(op="placeholder"), *graph.graph.output_node().all_input_nodes]
    if any(map(is_traceable_wrapper_subclass, examples_of(edges))):
        return "it has tensor subclasses"
    if torch._dynamo.config.compiled_autograd:
        return "compiled autograd is on"
    for node in graph.graph.nodes:
        if name_of(node) == "autograd_function_apply":
            forward, backward = (example_of(x).graph for x in node.all_input_nodes[:2])
            inputs = backward.find_nodes(op="placeholder")
            _, saved = forward.output_node().args[0]
            if not all(_sources(backward, inputs[: len(inputs) - len(saved)])):
                return "a custom function ignores the gradient that it is given"
    return None


def has_heads(graph: GraphModule) -> bool:
    """Whether the results of Dynamo's graph pass gradients to different inputs."""
    inputs = graph.graph.find_nodes(op="placeholder")
    learnt = [x for x in inputs if getattr(examples_of([x])[0], "requires_grad", False)]
    results = examples_of(graph.graph.output_node().all_input_nodes)
    found = zip(_sources(graph.graph, learnt), results, strict=True)
    return len({sources for sources, y in found if getattr(y, "requires_grad", False)}) > 1


def _sources(graph: Graph, inputs: Iterable[Node]) -> list[frozenset[Node]]:
    """For each result, those of the inputs that it depends on."""
    found = {x: frozenset([x]) for x in inputs}
    for node in graph.nodes:
        if node not in found:
            found[node] = frozenset().union(*(found[x] for x in node.all_input_nodes))
    return [found[x] for x in graph.output_node().all_input_nodes]


def note_sources(joint: GraphModule) -> None:
    """Record on each incoming gradient the inputs that its forward result depends on."""
    output = joint.graph.output_node()
    results = dict(zip(output.meta["desc"], tree_leaves(output.args[0]), strict=True))
    for gradient in filter(is_gradient, joint.graph.find_nodes(op="placeholder")):
        if result := results.get(getattr(gradient.meta["desc"], "output", None)):
            gradient.meta["sources"] = {x.meta["desc"] for x in _inputs_behind(result)}


def _inputs_behind(last: Node) -> set[Node]:
    seen, pending = {last}, [last]
    while pending:
        new = {x for x in pending.pop().all_input_nodes if not _is_number(x)} - seen
        seen |= new
        pending += new
    return {node for node in seen if node.op == "placeholder"}


def _unreached(graph: Graph, missing: Collection[int]) -> set[Node]:
    """Constant gradients, such as that of `x ** 0`, for inputs that only unused results read."""
    inputs, output = graph.find_nodes(op="placeholder"), graph.output_node()
    given = [x for i, x in enumerate(inputs) if is_gradient(x) and i not in missing]
    if not all("sources" in x.meta for x in given):
        return set()
    reached = set().union(*(x.meta["sources"] for x in given))
    results = zip(tree_leaves(output.args[0]), output.meta["desc"], strict=True)
    kept = {x for x, desc in results if not hasattr(desc, "grad_of") or desc.grad_of in reached}
    return {x for x in set(output.all_input_nodes) - kept if _inputs_behind(x).isdisjoint(given)}


class Backward:
    """A backward graph, with a variant for each set of gradients that are missing."""

    def __init__(self, graph: GraphModule, divide: Callable[[GraphModule], Steps]) -> None:
        self._boxed_call = True
        inputs = graph.graph.find_nodes(op="placeholder")
        self._gradients = [i for i, node in enumerate(inputs) if is_gradient(node)]
        self._whole = divide(graph)
        self._variant = lru_cache(_MOST_VARIANTS)(partial(_Variant, graph, divide))

    def __call__(self, arguments: list[Any]) -> Any:
        missing = [i for i in self._gradients if arguments[i] is None]
        return (self._variant(tuple(missing)) if missing else self._whole)(arguments)


class _Variant:
    def __init__(
        self, graph: GraphModule, divide: Callable[[GraphModule], Steps], missing: Sequence[int]
    ) -> None:
        graph = _without(graph, missing)
        inputs = graph.graph.find_nodes(op="placeholder")
        self._zeros = {i: example_of(inputs[i]) for i in missing if inputs[i].users}
        self._sizes = {
            i: expression(size)
            for i, node in enumerate(inputs)
            if isinstance(size := example_of(node), torch.SymInt)
        }
        self._steps = divide(graph)

    def __call__(self, arguments: list[Any]) -> Any:
        known = {size: arguments[i] for i, size in self._sizes.items()}
        for i, example in self._zeros.items():
            sizes = map(expression, example.shape)
            shape = [n if isinstance(n, int) else int(n.xreplace(known)) for n in sizes]
            arguments[i] = torch.zeros(shape, dtype=example.dtype, device=example.device)
        return self._steps(arguments)


def _is_number(node: Node) -> bool:
    return isinstance(example_of(node), torch.SymInt | torch.SymFloat | torch.SymBool | int | float)


def _absent(graph: Graph, missing: Collection[int]) -> set[Node]:
    """The nodes that only missing gradients feed, which eager would not run."""
    inputs = graph.find_nodes(op="placeholder")
    absent = {inputs[i] for i in missing}
    present = set(filter(is_gradient, inputs)) - absent
    for node in graph.nodes:
        if node.op != "call_function" or _is_number(node):
            continue
        operands = set(node.all_input_nodes)
        # A custom function's backward may give a gradient that is made from no other.
        adds_more = node.target is aten.add.Tensor and operands - absent
        if operands & present or (operands & absent and adds_more):
            present.add(node)
        elif operands & absent and not node.is_impure(impure_random=False):
            absent.add(node)
    return absent


def _without(module: GraphModule, missing: Collection[int]) -> GraphModule:
    absent, graph = _absent(module.graph, missing), Graph()
    dropped, twins = absent | _unreached(module.graph, missing), dict[Node, Node]()

    def zeros_if_absent(x: Node) -> Node:
        if x not in absent or not isinstance(example_of(x), torch.Tensor):
            return twins[x]
        zeros = graph.call_function(aten.zeros_like.default, (twins[x],))
        zeros.meta["val"] = example_of(x)
        return zeros

    for node in module.graph.nodes:
        if node.op == "output":
            graph.output(
                torch.fx.map_arg(node.args[0], lambda x: None if x in dropped else twins[x])
            )
        else:
            is_plain = node in absent or _is_number(node)
            twins[node] = graph.node_copy(node, twins.__getitem__ if is_plain else zeros_if_absent)
    variant = GraphModule(module, graph)
    graph.eliminate_dead_code()
    return variant
