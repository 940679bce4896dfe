"""Finding the uses of memory in Dynamo's graph that AOTAutograd would get wrong.

AOTAutograd functionalises: it replaces each in-place change with a new tensor. That has the same
elements, but may have other strides, no offset and no surrounding storage. The example values in
Dynamo's graph still have eager's layouts, so we read those.
"""

import inspect
import operator
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import TensorProperty, TensorPropertySource
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves

_BY_ADDRESS = {
    *("as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter"),
    *("_reshape_alias", "_reshape_alias_copy", "resize_", "resize_as_"),
}
_WINDOWS = {"unfold", *_BY_ADDRESS}
AUGMENTED = {name for name in dir(operator) if name[0] == "i" and hasattr(operator, name[1:])}
AUGMENTED |= {"iand", "ior"}


def _example(node: Node) -> Any:
    return node.meta.get("example_value")


def examples_of(nodes: Iterable[Node]) -> list[Any]:
    return list(map(_example, nodes))


def storage_of(x: Any) -> int | None:
    """A number that identifies a plain tensor's storage. None for anything else."""
    if not isinstance(x, torch.Tensor) or x.layout is not torch.strided or x.is_nested:
        return None
    if is_traceable_wrapper_subclass(x) or not torch._C._has_storage(x):
        return None
    return int(x.untyped_storage()._cdata)


def graphs_in(graph: GraphModule) -> list[GraphModule]:
    """The graph itself, and its subgraphs at any depth."""
    return [module for module in graph.modules() if isinstance(module, GraphModule)]


def _nodes(graph: GraphModule) -> Iterator[Node]:
    return (node for module in graphs_in(graph) for node in module.graph.nodes)


def name_of(node: Node) -> str:
    """The name of what a node calls, be it a method, a function or an ATen operator."""
    if node.op not in ("call_function", "call_method"):
        return ""
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def changed_storages(graph: GraphModule) -> set[int | None]:
    """Version counters miss some operators, and nodes hide changes inside a call, so use both."""
    tensors = filter(storage_of, examples_of(_nodes(graph)))
    versioned = [x for x in tensors if not x.is_inference() and x._version]
    return set(map(storage_of, versioned + _targets(graph)))


def _targets(graph: GraphModule) -> list[torch.Tensor]:
    written = (x for node in _nodes(graph) for x in written_by(node))
    return list(filter(storage_of, examples_of(written)))


def written_by(node: Node) -> list[Node]:
    """The operands that a node changes."""
    name, result = name_of(node), _example(node)
    if schema := getattr(getattr(node.target, "default", node.target), "_schema", None):
        given = dict(zip((x.name for x in schema.arguments), node.args, strict=False)) | node.kwargs
        written = [given.get(x.name) for x in schema.arguments if x.is_write]
    elif "out" in node.kwargs:
        written = [node.kwargs["out"]]
    elif name in ("setitem", "__setitem__") or (name.startswith("_foreach") and name[-1] == "_"):
        written = [node.args[0]]
    elif name.endswith("_") or name in AUGMENTED or _is_told_inplace(node):
        written = [x for x in node.all_input_nodes[:1] if _example(x) is result]
    else:
        written = []
    return [x for x in tree_leaves(written) if isinstance(x, Node)]


def _is_told_inplace(node: Node) -> bool:
    if getattr(node.target, "__module__", None) != "torch.nn.functional":
        return False
    names = inspect.signature(node.target).parameters  # type: ignore[arg-type]
    return bool((dict(zip(names, node.args, strict=False)) | node.kwargs).get("inplace"))


def repeats_elements(x: Any) -> bool:
    return bool(storage_of(x)) and any(
        statically_known_true(stride == 0) and not statically_known_true(size <= 1)
        for size, stride in zip(x.shape, x.stride(), strict=True)
    )


def _is_written_through(view: Node, storage: int | None) -> bool:
    def is_alias(node: Node) -> bool:
        return storage in map(storage_of, tree_leaves(_example(node)))

    return any(
        view in written_by(user) or (is_alias(user) and _is_written_through(user, storage))
        for user in view.users
    )


def _may_move(graph: GraphModule) -> set[int | None]:
    """The storages whose layout AOTAutograd may change: inputs, and non-contiguous targets."""
    inputs = examples_of(graph.graph.find_nodes(op="placeholder"))
    targets = _targets(graph)
    targets += [x._base for x in targets if x._base is not None]
    odd = [x for x in targets if not torch._prims_common.is_contiguous_or_false(x)]
    return set(map(storage_of, inputs + odd))


def untraceable(graph: GraphModule, changed: Collection[int | None]) -> str | None:
    """Why the graph must run in eager, if it must."""
    for node in _nodes(graph) if changed else ():
        name, x = name_of(node), _example(node)
        is_window = name in _WINDOWS or repeats_elements(x)
        if is_window and storage_of(x) in changed and _is_written_through(node, storage_of(x)):
            return f"it writes through {name or node.name}, whose elements may overlap"
        if name in ("detach", "_get_data_attr") and storage_of(x) in changed and x.grad_fn:
            return "it writes values that need a gradient into a detached tensor"
        if name in _BY_ADDRESS:
            storage = storage_of(_example(node.all_input_nodes[0]))
            if storage in changed and storage in _may_move(graph):
                return f"{name} reads memory that the graph changes"
    return None


def guard_offsets(graph: GraphModule) -> None:
    """Guard the offsets that `as_strided`'s gradient bakes in. Dynamo guards only symbolic ones."""
    read = (node.all_input_nodes[0] for node in _nodes(graph) if name_of(node) in _BY_ADDRESS)
    storages = set(map(storage_of, examples_of(read))) - {None}
    for node in graph.graph.find_nodes(op="placeholder"):
        x, source = _example(node), getattr(node, "_dynamo_source", None)
        is_learnt = storage_of(x) in storages and x.requires_grad
        if source and is_learnt and isinstance(x.storage_offset(), int):
            offset = TensorPropertySource(source, TensorProperty.STORAGE_OFFSET)
            install_guard(offset.make_guard(GuardBuilder.EQUALS_MATCH))
