"""Decompositions of our own, which run while PyTorch traces."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opweld.formats.aten.checks import CHECKED
from opweld.formats.aten.foreach import FOREACH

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
    scale = max(int(q.shape[-1]), 1) ** -0.5 if scale is None else scale
    mask = q.new_zeros(()) if attn_mask is None else attn_mask.to(q.dtype)
    queries, keys = q.shape[2], k.shape[2]
    if is_causal:
        mask = torch.where(torch.ones(queries, keys, dtype=torch.bool).tril(), mask, -torch.inf)
    for_q, for_k, for_v = torch.ops.opweld.attention_gradients(grad, q, k, v, mask, scale)
    if shares != 1:
        for_k, for_v = (x.unflatten(1, (-1, shares)).sum(2) for x in (for_k, for_v))
    # The views that follow count on the strides that PyTorch's kernel gives.
    return tuple(
        x.to(dtype).transpose(1, 2).contiguous().transpose(1, 2) for x in (for_q, for_k, for_v)
    )


_LIBRARY = torch.library.Library("opweld", "FRAGMENT")  # type: ignore[no-untyped-call]
_LIBRARY.define(  # type: ignore[no-untyped-call]
    "fourier(Tensor parts, int axis, SymInt length, bool inverse, bool onesided) -> Tensor"
)
_LIBRARY.define(  # type: ignore[no-untyped-call]
    "attention_gradients(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor mask, float scale)"
    " -> (Tensor, Tensor, Tensor)"
)


@torch.library.register_fake("opweld::attention_gradients", lib=_LIBRARY)  # type: ignore[untyped-decorator]
def _gradients_type(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in (q, k, v))


@torch.library.register_fake("opweld::fourier", lib=_LIBRARY)  # type: ignore[untyped-decorator]
def _fourier_type(parts: Tensor, axis: int, length: int, inverse: bool, onesided: bool) -> Tensor:
    """A transform of [..., real and imaginary], so that no complex tensor enters a program."""
    shape = [*parts.shape[:-1], 1 if inverse and onesided else 2]
    shape[axis] = length // 2 + 1 if onesided and not inverse else length
    return parts.new_empty(shape)


def _transformed(
    parts: Tensor, steps: Sequence[tuple[int, int, bool]], inverse: bool, normalisation: int
) -> Tensor:
    """Each step is an axis, its length, and whether the spectrum along it is one-sided."""
    for axis, length, onesided in steps:
        parts = torch.ops.opweld.fourier(parts, axis % (parts.ndim - 1), length, inverse, onesided)
    count = math.prod(length for _, length, _ in steps)
    return (
        parts / (torch.sym_sqrt(count) if normalisation == 1 else count) if normalisation else parts
    )


def _real_to_complex(x: Tensor, axes: list[int], normalisation: int, onesided: bool) -> Tensor:
    steps = [(axis, x.shape[axis], onesided and axis == axes[-1]) for axis in reversed(axes)]
    return torch.view_as_complex(_transformed(x.unsqueeze(-1), steps, False, normalisation))


def _complex_to_real(z: Tensor, axes: list[int], normalisation: int, length: int) -> Tensor:
    steps = [*((axis, z.shape[axis], False) for axis in axes[:-1]), (axes[-1], length, True)]
    return _transformed(torch.view_as_real(z.resolve_conj()), steps, True, normalisation).squeeze(
        -1
    )


def _complex_to_complex(z: Tensor, axes: list[int], normalisation: int, forward: bool) -> Tensor:
    steps, parts = (
        [(axis, z.shape[axis], False) for axis in axes],
        torch.view_as_real(z.resolve_conj()),
    )
    return (
        torch.view_as_complex(_transformed(parts, steps, not forward, normalisation))
        if axes
        else z.clone()
    )


def _embedding_renorm(weight: Tensor, indices: Tensor, most: float, p: float) -> Tensor:
    rows = weight[places := indices.flatten()]
    norms = torch.linalg.vector_norm(rows, p, 1, keepdim=True)
    shrunk = torch.where(norms > most, rows * (most / (norms + 1e-7)), rows)
    return weight.index_put((places,), shrunk)


OURS: dict[Any, Callable[..., Any]] = {
    **CHECKED,
    **FOREACH,
    aten.embedding_renorm.default: _embedding_renorm,
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: _attention_backward,
    aten._fft_r2c.default: _real_to_complex,
    aten._fft_c2r.default: _complex_to_real,
    aten._fft_c2c.default: _complex_to_complex,
}
