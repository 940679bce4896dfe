"""Distances between all pairs of rows, and their gradient."""

from typing import Any

import numpy as np

from opweld.dtypes import FLOATS, Array
from opweld.ir import Shape, TensorType, Value, check, primitive
from opweld.ir.requirements import broadcast_shapes, require_equal
from opweld.ir.sizes import RunTimeFloat
from opweld.opset.elementwise import common_dtype


def _differences(x1: Array, x2: Array) -> Array:
    difference: Array = x1[..., :, None, :].astype(np.float64) - x2[..., None, :, :]
    return difference


def _cdist(x1: Array, x2: Array, *, p: float) -> Any:
    size = np.abs(_differences(x1, x2))
    if p == 0:
        return np.sign(size).sum(-1)
    largest = size.max(-1, initial=0)
    if p == np.inf:
        return largest
    scale = np.where(np.isfinite(largest) & (largest > 0), largest, 1)
    return scale * ((size / scale[..., None]) ** p).sum(-1) ** (1 / p)


def _cdist_backward(grad: Array, x1: Array, x2: Array, dist: Array, *, p: float) -> Any:
    d, whole = _differences(x1, x2), dist[..., None]
    if p == 0:
        slopes = np.zeros_like(d)
    elif p == 1:
        slopes = np.sign(d)
    elif p == np.inf:
        size = np.abs(d).astype(x1.dtype)
        largest = size.max(-1, initial=0, keepdims=True)
        slopes = np.where(np.isnan(largest), np.nan, np.sign(d) * (size == largest))
    else:
        slopes = np.where(d == 0, 0, np.sign(d) * (np.abs(d) / whole) ** (p - 1))
        slopes = np.where(np.isnan(whole), np.nan, np.where(whole == 0, 0, slopes))
    return (grad[..., None] * slopes).sum(-2)


def _pairs(x1: Value, x2: Value, p: float | RunTimeFloat) -> Shape:
    check(isinstance(p, RunTimeFloat) or p >= 0, f"p must be 0 or more, not {p}")
    check(min(x1.rank, x2.rank) >= 2, f"needs ranks of 2 or more, not {x1.rank} and {x2.rank}")
    require_equal(x1.shape[-1], x2.shape[-1], "x1 has {} columns, but x2 has {}")
    return (*broadcast_shapes(x1.shape[:-2], x2.shape[:-2]), x1.shape[-2], x2.shape[-2])


@primitive(_cdist)
def cdist(x1: Value, x2: Value, *, p: float = 2.0) -> TensorType:
    """The p-norm distance from each row of [..., r1, c] to each row of [..., r2, c]."""
    return TensorType(common_dtype(x1, x2, among=FLOATS), _pairs(x1, x2, p))


@primitive(_cdist_backward)
def cdist_backward(grad: Value, x1: Value, x2: Value, dist: Value, *, p: float) -> TensorType:
    """The gradient of `cdist` for `x1`, in the broadcast shape. `dist` is the forward result."""
    pairs = _pairs(x1, x2, p)
    for name, each in (("grad", grad), ("dist", dist)):
        check(each.rank == len(pairs), f"{name} has rank {each.rank}, the distances {len(pairs)}")
        for axis, sizes in enumerate(zip(each.shape, pairs, strict=True)):
            require_equal(*sizes, f"{name} has size {{}} on axis {axis}, the distances {{}}")
    common_dtype(grad, among=FLOATS)
    return TensorType(common_dtype(x1, x2, dist, among=FLOATS), (*pairs[:-1], x1.shape[-1]))
