"""`interpolate` as eager's CPU kernels compute it.

They ignore the scale of an axis that keeps its size, or for nearest neighbours doubles it.
PyTorch's decompositions do not. Which kernels do so differs between forward and backward.
"""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

aten = torch.ops.aten
Scales = Sequence[float]

_SMALL_IMAGE = 128  # the most that its height and width add up to


class _WithGradientOf(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, value: Tensor, other: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad


def _rounded(x: Tensor, y: Tensor, scales: Scales, wholes: Sequence[int]) -> list[float]:
    """A scale is one of `wholes` if it gave the size that this would."""

    def rounded(scale: float, before: int, after: int) -> float:
        alike = (n for n in wholes if n < scale < n + 1 and after == n * before)
        return float(next(alike, scale))

    return list(map(rounded, scales, x.shape[2:], y.shape[2:]))


def _nearest_rounds(x: Tensor, y: Tensor) -> bool:
    if x.ndim == 3:
        return False
    layout = torch.channels_last if x.ndim == 4 else torch.channels_last_3d
    is_small = x.ndim == 4 and y.shape[2] + y.shape[3] <= _SMALL_IMAGE
    return bool(is_small or (x.is_contiguous(memory_format=layout) and x.shape[1] > 3))


def _neighbours(
    x: Tensor, axis: int, size: int, scale: float | None, align_corners: bool
) -> list[tuple[Tensor, Tensor | None]]:
    """The places that each output reads along an axis, and their weights."""
    before, dtype = x.shape[axis], torch.promote_types(x.dtype, torch.float32)
    places = torch.arange(size, device=x.device).view(size, *[1] * (x.ndim - 1 - axis))
    if scale == 1 if scale else statically_known_true(size == before):
        return [(places, None)]
    if align_corners:
        source = places.to(dtype) * ((before - 1) / torch.sym_max(size - 1, 1))  # type: ignore[no-untyped-call]
    else:
        source = (places.to(dtype) + 0.5) * (1 / scale if scale else before / size) - 0.5
    low = source.clamp(min=0).long().clamp(max=before - 1)
    share = (source - low).clamp(0, 1)
    return [(low, 1 - share), ((low + 1).clamp(max=before - 1), share)]


def _linear(x: Tensor, y: Tensor, scales: Scales | None, align_corners: bool) -> Tensor:
    """A weighted sum. The decomposition takes differences, which turn infinities into NaN."""
    factors = _rounded(x, y, scales, [1]) if scales else [None] * (x.ndim - 2)
    neighbours = [
        _neighbours(x, axis, y.shape[axis], scale, align_corners)
        for axis, scale in enumerate(factors, 2)
    ]
    wide = x.to(torch.promote_types(x.dtype, torch.float32))

    def blended(*places: Tensor) -> Any:
        if len(places) == len(neighbours):
            return aten._unsafe_index(wide, [None, None, *places])
        terms = (
            blended(*places, place) if weight is None else blended(*places, place) * weight
            for place, weight in neighbours[len(places)]
        )
        return reduce(operator.add, terms)

    result: Tensor = blended() if x.is_floating_point() else blended().round()
    return result.to(x.dtype).contiguous(memory_format=suggest_memory_format(x))


def _corrected(
    x: Tensor,
    y: Tensor,
    mode: str,
    scales: Scales | None,
    align_corners: bool,
    resampled: Callable[[Scales], Tensor],
) -> Tensor:
    """`y` is what the decomposition gives, and `resampled` gives that for other scales."""
    if x.device.type != "cpu":
        return y
    if mode.endswith("linear"):
        return _linear(x, y, scales, align_corners)
    if not scales or mode not in ("nearest", "bicubic"):
        return y
    rounded = _rounded(x, y, scales, [1, 2] if mode == "nearest" else [1])
    if rounded == list(scales) or (mode == "bicubic" and rounded != [1, 1]):
        return y
    if mode == "nearest" and _nearest_rounds(x, y):
        return resampled(rounded)
    if y.requires_grad:
        y = _WithGradientOf.apply(y.detach(), resampled(rounded))  # type: ignore[no-untyped-call]
    return y


def _interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    def resampled(factors: Any) -> Tensor:
        options = (mode, align_corners, recompute_scale_factor, antialias)
        result: Tensor = functional.interpolate(input, size, factors, *options)
        return result

    y, scales = resampled(scale_factor), None
    if scale_factor is not None and not recompute_scale_factor:
        is_each = isinstance(scale_factor, Sequence)
        scales = scale_factor if is_each else [scale_factor] * (input.ndim - 2)
    return y if antialias else _corrected(input, y, mode, scales, bool(align_corners), resampled)


def _upsample_bilinear(input: Tensor, size: Any = None, scale_factor: Any = None) -> Tensor:
    return _interpolate(input, size, scale_factor, "bilinear", align_corners=True)


def _operator(op: Any, mode: str) -> Callable[..., Tensor]:
    def upsample(x: Tensor, size: Any, *options: Any) -> Tensor:
        *corners, scales = options
        y = op(x, size, *options)
        return _corrected(x, y, mode, scales, any(corners), lambda s: op(x, size, *corners, s))

    return upsample


CORRECTED: dict[Any, Callable[..., Tensor]] = {
    **dict.fromkeys(
        (functional.interpolate, functional.upsample, functional.upsample_nearest), _interpolate
    ),
    functional.upsample_bilinear: _upsample_bilinear,
}
for _name in "nearest1d nearest2d nearest3d linear1d bilinear2d trilinear3d bicubic2d".split():  # noqa: SIM905
    _op = getattr(aten, f"upsample_{_name}").vec
    CORRECTED[_op] = _operator(_op, _name[:-2])
