"""Matrix products, normalisation, attention and distances."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opweld import opset
from opweld.dtypes import boolean, f32, f64, i64
from opweld.formats.aten.table import (
    Out,
    Scalar,
    axes_of,
    filled,
    need,
    number,
    tensor,
    translates,
    widened,
)
from opweld.ir import Size, Value
from opweld.ir.sizes import clamp
from opweld.opset import transformer
from opweld.opset.fourier import transformed
from opweld.opset.indexing import positions, scatter
from opweld.opset.norms import shift_and_scale

_SMALL_PRODUCT = 399  # multiplications


@translates("mm.default", "bmm.default")
def mm(out: Out, a: Value, b: Value) -> Value:
    return a @ b


@translates("addmm.default", "baddbmm.default")
def addmm(out: Out, c: Value, a: Value, b: Value, *, beta: Scalar = 1, alpha: Scalar = 1) -> Value:
    if (beta, alpha) == (1, 1) and b.rank == 2 and c.shape == b.shape[1:]:
        return opset.linear(a, b, c)
    # Eager hands float32 and float64 to BLAS, unless they are a batch of small products.
    work = a.shape[-2] * a.shape[-1] * b.shape[-1]
    by_blas = clamp(work - _SMALL_PRODUCT, 0, 1) if a.rank == 3 else 1
    product = _scaled(widened(a @ b), alpha, by_blas if a.dtype in (f32, f64) else 0)
    return product if beta == 0 else product + _scaled(widened(c), beta, 1)


def _scaled(x: Value, factor: Scalar, zero_ignores: Size) -> Value:
    """If `zero_ignores` is 1, a factor of 0 gives zeros even for NaN."""
    factor = tensor(factor, x.dtype)
    ignored = opset.logical_and(opset.equal(factor, 0), tensor(zero_ignores, boolean))
    if (known := opset.known_scalar(ignored)) is not None:
        return filled(x.shape, 0, x.dtype) if known else x * factor
    is_nonzero = opset.known_scalar(factor)
    return x * factor if is_nonzero else opset.where(ignored, tensor(0, x.dtype), x * factor)


@translates("addmv.default")
def addmv(out: Out, c: Value, a: Value, x: Value, *, beta: Scalar = 1, alpha: Scalar = 1) -> Value:
    product = opset.reshape(widened(mv(out, a, x)), shape=out.shape)
    product = _scaled(product, alpha, int(a.dtype in (f32, f64)))
    return product if beta == 0 else product + _scaled(widened(c), beta, 1)


@translates("addbmm")
def addbmm(out: Out, c: Value, a: Value, b: Value, **factors: Scalar) -> Value:
    depth = a.shape[0] * a.shape[2]
    a = opset.reshape(opset.transpose(a, perm=(1, 0, 2)), shape=(a.shape[1], depth))
    return addmm(out, c, a, opset.reshape(b, shape=(depth, b.shape[2])), **factors)


@translates("mv")
def mv(out: Out, a: Value, x: Value) -> Value:
    return opset.mv(a, x) if a.dtype.is_float else a @ opset.unsqueeze(x, [1])


@translates("_softmax")
def softmax(out: Out, x: Value, dim: int, half_to_float: bool) -> Value:
    return opset.softmax(widened(x), axes=axes_of(x, dim))


@translates("_log_softmax")
def log_softmax(out: Out, x: Value, dim: int, half_to_float: bool) -> Value:
    return opset.log_softmax(widened(x), axes=axes_of(x, dim))


@translates("_safe_softmax")
def safe_softmax(out: Out, x: Value, dim: int, dtype: Any = None) -> Value:
    x, axes = widened(tensor(x, out.dtype)), axes_of(x, dim)
    return transformer.unless_all_masked(opset.softmax(x, axes=axes), x, axes)


@translates("native_layer_norm")
def layer_norm(
    out: Out, x: Value, shape: Sequence[Size], gain: Value | None, bias: Value | None, eps: float
) -> tuple[Value, ...]:
    x, axes = widened(x), tuple(range(x.rank - len(shape), x.rank))
    average, scale = shift_and_scale(x, axes, number(eps))
    gain, bias = tensor(gain or 1, x.dtype), tensor(bias or 0, x.dtype)
    return opset.layer_norm(x, gain, bias, axes=axes, eps=eps), average, scale


@translates("_native_batch_norm_legit_no_training")
def batch_norm(
    out: Out,
    x: Value,
    gain: Value | None,
    bias: Value | None,
    average: Value,
    variance: Value,
    momentum: float,
    eps: float,
) -> tuple[Value | None, ...]:
    x = widened(x)
    vectors = (gain or 1, bias or 0, average, variance)
    spread = (opset.broadcast_to(tensor(each, x.dtype), shape=x.shape[1:2]) for each in vectors)
    return opset.batch_norm(x, *spread, eps=number(eps)), None, None


@translates("_scaled_dot_product_flash_attention_for_cpu")
def attention(
    out: Out,
    q: Value,
    k: Value,
    v: Value,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    attn_mask: Value | None = None,
    scale: Scalar | None = None,
) -> tuple[Value, Value | None]:
    need(dropout_p == 0, "it has dropout")
    if scale is None:
        need(isinstance(q.shape[-1], int), "its depth varies")
        scale = max(number(q.shape[-1]), 1) ** -0.5
    mask = tensor(attn_mask or 0, q.dtype)
    if is_causal:
        mask = transformer.masked(
            transformer.causal_mask(positions((q.shape[2], 1), 0), k.shape[2]), mask
        )
    if q.shape[1] != k.shape[1]:
        mask = transformer.in_groups(mask, k.shape[1])
        q, k, v = transformer.grouped_heads(q, k, v)
    result = opset.attention(q, k, v, mask, scale=number(scale))
    if attn_mask:
        result = transformer.unless_all_masked(result, mask)
    return opset.reshape(result, shape=out.shape), None


@translates("opweld.attention_gradients")
def attention_backward(
    out: Out, grad: Value, q: Value, k: Value, v: Value, mask: Value, scale: float
) -> tuple[Value, ...]:
    return transformer.attention_gradients.results(grad, q, k, v, mask, scale=scale)


@translates("_cdist_forward")
def cdist(out: Out, x1: Value, x2: Value, p: float, compute_mode: int | None) -> Value:
    return opset.cdist(x1, x2, p=number(p))


@translates("_cdist_backward")
def cdist_backward(out: Out, grad: Value, x1: Value, x2: Value, p: float, dist: Value) -> Value:
    if 0 in dist.shape:
        return tensor(0, out.dtype)
    return opset.cdist_backward(grad, x1, x2, dist, p=number(p))


def _upper_places(x: Value) -> Value:
    count = int(number(x.shape[0]))
    rows, columns = np.triu_indices(count, 1)
    return opset.literal(rows * count + columns, i64)


@translates("_pdist_forward")
def pdist(out: Out, x: Value, p: float = 2) -> Value:
    square = opset.cdist(x, x, p=number(p))
    return opset.gather(
        opset.reshape(square, shape=(x.shape[0] * x.shape[0],)), _upper_places(x), axis=0
    )


@translates("_pdist_backward")
def pdist_backward(out: Out, grad: Value, x: Value, p: float, dist: Value) -> Value:
    def square(upper: Value) -> Value:
        rows = x.shape[0]
        flat = scatter(filled((rows * rows,), 0, x.dtype), _upper_places(x), upper, axis=0)
        half = opset.reshape(flat, shape=(rows, rows))
        return half + opset.swap_last(half)

    return opset.cdist_backward(square(grad), x, x, square(dist), p=number(p))


@translates("opweld.fourier")
def fourier(out: Out, x: Value, axis: int, length: Size, inverse: bool, onesided: bool) -> Value:
    return transformed(x, axis, length, inverse=inverse, onesided=onesided)
