"""The checks that eager's kernels make, and PyTorch's decompositions of them leave out."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_true

aten = torch.ops.aten
Conditions = dict[str, Tensor]  # for each message, what must be true of every element


def _with_checks(op: Any, conditions: Callable[..., Conditions]) -> Callable[..., Any]:
    decomposition = torch._decomp.decomposition_table[op]

    def decomposed(*arguments: Any, **options: Any) -> Any:
        result = decomposition(*arguments, **options)
        for message, holds in conditions(*arguments, **options).items():
            aten._assert_async.msg(holds.all(), f"{op.overloadpacket.__name__}: {message}")
        return result

    return decomposed


def _probabilities(x: Tensor, target: Tensor, *_: Any, **__: Any) -> Conditions:
    return {
        f"all elements of {name} should be between 0 and 1": (p >= 0) & (p <= 1)
        for name, p in (("input", x), ("target", target))
    }


def _slices(x: Tensor, dim: int, index: Tensor, source: Tensor, **_: Any) -> Conditions:
    if x.ndim and source.ndim:
        wanted = list(x.shape)
        wanted[dim] = index.numel()
        fits = source.ndim == x.ndim and all(
            guard_or_true(a == b) for a, b in zip(source.shape, wanted, strict=True)
        )
        if not fits:
            raise RuntimeError(f"the source has shape {list(source.shape)}, not {wanted}")
    return {"an index is negative, and so out of range": index >= 0}


def _places(x: Tensor, indices: Tensor, sizes: Sequence[int], *_: Any) -> Conditions:
    return {"an index is outside the output": (indices >= 0) & (indices < math.prod(sizes))}


def _deviations(mean: Any, std: Tensor, **_: Any) -> Conditions:
    return {"all elements of std should be 0 or more": std >= 0}


_CONDITIONS: dict[Any, Callable[..., Conditions]] = {
    aten.binary_cross_entropy.default: _probabilities,
    aten.index_add.default: _slices,
    aten.index_copy.default: _slices,
    aten.max_unpool2d.default: _places,
    aten.max_unpool3d.default: _places,
    aten.normal.Tensor_Tensor: _deviations,
    aten.normal.float_Tensor: _deviations,
}
CHECKED = {op: _with_checks(op, conditions) for op, conditions in _CONDITIONS.items()}
