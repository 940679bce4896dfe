"""A differentiable `torch.cdist`, on opweld's kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from opweld import ops
from opweld.errors import Error, Unsupported

_MODES = (
    "use_mm_for_euclid_dist_if_necessary",
    "use_mm_for_euclid_dist",
    "donot_use_mm_for_euclid_dist",
)


def as_autocast_has_it(x: Tensor) -> Tensor:
    is_on = torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu")
    lifts = is_on and x.is_floating_point() and x.dtype != torch.float64
    return x.float() if lifts else x


def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = _MODES[0]) -> Tensor:
    """As `torch.cdist`, but accurate for close points in every `compute_mode`."""
    if compute_mode not in _MODES:
        raise Error(f"cdist: compute_mode is {compute_mode!r}, not one of {', '.join(_MODES)}")
    if torch.compiler.is_compiling():
        return torch.cdist(x1, x2, p, _MODES[2])
    for name, x in (("x1", x1), ("x2", x2)):
        if not isinstance(x, Tensor):
            raise Error(f"cdist: {name} must be a PyTorch tensor, not a {type(x).__name__}")
    result: Tensor = _Distances.apply(as_autocast_has_it(x1), as_autocast_has_it(x2), p)  # type: ignore[no-untyped-call]
    return result


class _Batchable(torch.autograd.Function):
    """A function of tensors whose batch axes broadcast, and then of p."""

    @classmethod
    def vmap(cls, info: Any, dims: Sequence[int | None], *arguments: Any) -> tuple[Tensor, int]:
        """Move the mapped axis to the front, and give all the tensors one rank."""
        *tensors, p = arguments
        moved = [
            x.expand(info.batch_size, *x.shape) if dim is None else x.movedim(dim, 0)
            for x, dim in zip(tensors, dims, strict=False)
        ]
        rank = max(x.ndim for x in moved)
        return cls.apply(*(x[:, *[None] * (rank - x.ndim)] for x in moved), p), 0  # type: ignore[no-untyped-call]


class _Distances(_Batchable):
    """Autograd sums each gradient down from the broadcast shape."""

    @staticmethod
    def forward(x1: Tensor, x2: Tensor, p: float) -> Tensor:
        return ops.cdist(x1, x2, p)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:2], output)
        ctx.p = inputs[2]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x1, x2, dist = ctx.saved_tensors
        sides = ((grad, x1, x2, dist), (grad.mT, x2, x1, dist.mT))
        return *(
            _Gradient.apply(*side, ctx.p) if wanted else None  # type: ignore[no-untyped-call]
            for side, wanted in zip(sides, ctx.needs_input_grad, strict=False)
        ), None


class _Gradient(_Batchable):
    @staticmethod
    def forward(grad: Tensor, x1: Tensor, x2: Tensor, dist: Tensor, p: float) -> Tensor:
        return ops.cdist_backward(grad, x1, x2, p, dist)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:4])
        ctx.p = inputs[4]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, v: Tensor) -> tuple[Tensor | None, ...]:
        """The second derivative. At p = 2, `forward` sums grad / dist · (x1 − x2) over x2."""
        if ctx.p != 2:
            raise Unsupported(f"cdist has a second derivative only at p = 2, not at p = {ctx.p}")
        grad, x1, x2, dist = ctx.saved_tensors
        if not dist.numel() or not x1.numel():
            return *(torch.zeros_like(x) for x in ctx.saved_tensors), None
        inverse = ops.where(ops.equal(dist, 0), dist, ops.div(1, dist))
        w, centre = ops.mul(grad, inverse), ops.mean(x2, axes=-2)
        own = ops.reduce_sum(ops.mul(v, ops.sub(x1, centre)), axes=-1)
        along = ops.mul(ops.sub(own, ops.matmul(v, ops.sub(x2, centre).mT)), inverse)
        for_x1, for_x2 = ops.mul(v, ops.reduce_sum(w, axes=-1)), ops.neg(ops.matmul(w.mT, v))
        return along, for_x1, for_x2, ops.neg(ops.mul(along, w)), None
