"""Corrections to operators that PyTorch takes apart before any decomposition of ours is asked.

Their calls are replaced in the graph that is to be traced.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.nn import _reduction, functional
from torch.utils._pytree import tree_leaves

from opweld.formats.aten import recurrent, resampling
from opweld.formats.aten.translator import example_of

aten = torch.ops.aten
_ASSERTIONS = ("_assert_async", "_assert_scalar", "sym_constrain_range")


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    result: Tensor = functional.one_hot(tensor, num_classes)
    is_class = (tensor >= 0) & (tensor < result.shape[-1])
    aten._assert_async.msg(is_class.all(), "one_hot: a class is negative, or not under num_classes")
    return result


def _assert_async(condition: Tensor, *message: str, **named: str) -> None:
    """The overload that has no message is taken for dead code."""
    words = (*message, *named.values(), "an assertion failed: a tensor is zero")
    aten._assert_async.msg(condition, words[0])


def _multilabel_margin(x: Tensor, target: Tensor, reduction: int = 1) -> Tensor:
    """PyTorch's decomposition counts the places after the -1 that ends a list of labels."""
    shape = aten.multilabel_margin_loss.default(x, target, 0).shape
    rows, labels = torch.atleast_2d(x, target)  # type: ignore[no-untyped-call]
    count = rows.shape[1]
    is_valid = (labels >= -1) & (labels < count)
    aten._assert_async.msg(is_valid.all(), "multilabel_margin_loss: a target is out of range")
    is_listed = ((labels < 0).cumsum(1) == 0).unsqueeze(2)
    is_label = (is_listed & (labels.unsqueeze(2) == torch.arange(count, device=x.device))).any(1)
    margins = 1 - rows.gather(1, labels.clamp(min=0)).unsqueeze(2) + rows.unsqueeze(1)
    counted = is_listed & ~is_label.unsqueeze(1) & (margins > 0)
    losses: Tensor = torch.where(counted, margins, 0).sum((1, 2)).reshape(shape) / count
    return losses if reduction == 0 else losses.mean() if reduction == 1 else losses.sum()


def _multilabel_margin_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    if size_average is not None or reduce is not None:
        reduction = _reduction.legacy_get_string(size_average, reduce)
    return _multilabel_margin(input, target, _reduction.get_enum(reduction))


def _quantile(function: Any) -> Callable[..., Tensor]:
    def checked(input: Tensor, q: Any, *rest: Any, **options: Any) -> Tensor:
        if isinstance(q, Tensor):
            aten._assert_async.msg(((q >= 0) & (q <= 1)).all(), "quantile: q is not from 0 to 1")
        result: Tensor = function(input, q, *rest, **options)
        return result

    return checked


def _with_exact_out(function: Any) -> Callable[..., Any]:
    """For those that convert nothing to the dtype of `out`."""

    def checked(*arguments: Any, out: Any = None, **options: Any) -> Any:
        results = function(*arguments, **options)
        if out is None:
            return results
        for given, result in zip(tree_leaves(out), tree_leaves(results), strict=True):
            if given.dtype != result.dtype:
                raise RuntimeError(f"out should have dtype {result.dtype}, not {given.dtype}")
        return function(*arguments, **options, out=out)

    return checked


_QUANTILES = (torch.quantile, torch.nanquantile, aten.quantile.default, aten.nanquantile.default)
# By a node's target, which for a method is its name.
_CORRECTED: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((functional.one_hot, aten.one_hot, aten.one_hot.default), _one_hot),
    **dict.fromkeys(
        (torch._assert_async, aten._assert_async, aten._assert_async.default), _assert_async
    ),
    **{function: _quantile(function) for function in _QUANTILES},
    **{name: _quantile(getattr(torch, name)) for name in ("quantile", "nanquantile")},
    **{function: _with_exact_out(function) for function in (torch.aminmax, torch.complex)},
    functional.multilabel_margin_loss: _multilabel_margin_loss,
    aten.multilabel_margin_loss.default: _multilabel_margin,
    **recurrent.CORRECTED,
    **resampling.CORRECTED,
}


def _use(results: Any) -> None:
    for result in [x for x in tree_leaves(results) if isinstance(x, Tensor)][:1]:
        aten._assert_async.msg(result.new_ones(()), "this cannot fail")


def _has_assertions(body: Any) -> bool:
    modules = body.modules() if isinstance(body, GraphModule) else ()
    targets = (x.target for m in modules if isinstance(m, GraphModule) for x in m.graph.nodes)
    return any(kind in str(target) for target in targets for kind in _ASSERTIONS)


def _is_unused_check(node: Node) -> bool:
    """Tracing drops a branch or a loop whose results are unused, and the assertions in it."""
    is_used = any(user.users or user.target is not operator.getitem for user in node.users)
    bodies = (example_of(x) for x in node.all_input_nodes if x.op == "get_attr")
    return not is_used and any(map(_has_assertions, bodies))


def correct_composites(root: GraphModule) -> None:
    for module in root.modules():
        if not isinstance(module, GraphModule):
            continue
        calls = [node for node in module.graph.nodes if node.op in ("call_function", "call_method")]
        corrected = [node for node in calls if node.target in _CORRECTED]
        unused = list(filter(_is_unused_check, calls))
        for node in corrected:
            node.op, node.target = "call_function", _CORRECTED[node.target]
        for node in unused:
            with module.graph.inserting_after(node):
                module.graph.call_function(_use, (node,)).meta = node.meta | {"val": None}
        if corrected or unused:
            module.recompile()
