"""Decompositions of our own, which run while PyTorch traces."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    """It works the weights out again, so that the forward pass need not keep `logsumexp`."""
    dtype, shares = q.dtype, q.shape[1] // k.shape[1]
    grad, q, k, v = (x.to(torch.promote_types(dtype, torch.float32)) for x in (grad, q, k, v))
    if shares != 1:
        k, v = (x.repeat_interleave(shares, 1) for x in (k, v))
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    scores = q @ k.mT * scale
    if attn_mask is not None:
        scores = scores + attn_mask
    if is_causal:
        seen = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
        scores = scores.masked_fill(~seen, -torch.inf)
    weights = aten._safe_softmax(scores, -1)
    pull = grad @ v.mT
    pull = weights * (pull - (pull * weights).sum(-1, keepdim=True)) * scale
    for_q, for_k, for_v = pull @ k, pull.mT @ q, weights.mT @ grad
    if shares != 1:
        for_k, for_v = (x.unflatten(1, (-1, shares)).sum(2) for x in (for_k, for_v))
    # The views that follow count on the strides that PyTorch's kernel gives.
    return tuple(
        x.to(dtype).transpose(1, 2).contiguous().transpose(1, 2) for x in (for_q, for_k, for_v)
    )


OURS: dict[Any, Callable[..., Any]] = {
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: _attention_backward,
}
