"""Attention with as many heads of keys as of queries."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

from opweld import opset
from opweld.dtypes import i64
from opweld.formats.integers import scalar
from opweld.formats.onnx.attributes import takes_attributes
from opweld.formats.onnx.microsoft.heads import (
    merge_heads,
    penalties,
    refuse,
    scale_for,
    split_heads,
)
from opweld.formats.onnx.microsoft.quantised import matmul_to_float
from opweld.formats.onnx.translation import translates
from opweld.ir import Size, Value, check
from opweld.ir.sizes import greatest, least
from opweld.opset import as_dtype, less, less_equal, literal, reshape, tensor_of, where
from opweld.opset.elementwise import is_within
from opweld.opset.indexing import positions, stack
from opweld.opset.views import chunks, moved_axis, pick, provided


def _seen_keys(mask: Value, batch: Size, queries: Size, keys: Size) -> Value:
    """From ones and zeros, or from a vector that starts with each sample's end."""
    check(0 < mask.rank < 4, f"a mask of rank {mask.rank} is not supported")
    if mask.rank == 3:
        return less(0, reshape(mask, shape=(batch, 1, queries, keys)))
    if mask.rank == 2:
        is_dummy = opset.equal(tensor_of(mask.shape[1]), 1)  # one column masks nothing
        seen = opset.unsqueeze(opset.logical_or(less(0, mask), is_dummy), [1, 2])
        return opset.broadcast_to(seen, shape=(batch, 1, 1, keys))
    # The ends are alone, or are followed by the starts, or by offsets that only a GPU reads.
    count, lengths = mask.shape[0], (batch, 2 * batch, 3 * batch + 2)
    mask = provided(
        as_dtype(mask, i64),
        margin=-least(*(greatest(count - n, n - count) for n in lengths)),
        otherwise="a mask of rank 1 must have batch, 2 * batch or 3 * batch + 2 elements",
    )
    ends, starts = (
        reshape(opset.narrow(mask, axis=0, start=start, count=batch), shape=(batch, 1, 1, 1))
        for start in (0, least(count - batch, batch))
    )
    first = where(opset.equal(tensor_of(count), tensor_of(2 * batch)), starts, literal(0, i64))
    return is_within(opset.iota(count=keys), first, ends - 1)


def _attended(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    bias: Value | None,
    *,
    causal: bool,
    past: Size,
    scale: float,
    penalty: float,
) -> Value:
    (batch, _, queries, _), keys, dtype = q.shape, k.shape[2], q.dtype
    added = [penalties(_seen_keys(mask, batch, queries, keys), penalty, dtype)] if mask else []
    if causal:
        # As in ONNX Runtime, the last query sees every key, even if they outnumber the queries.
        query = positions((queries, 1), 0)
        latest = where(
            less(query, tensor_of(queries - 1)), query + tensor_of(past), tensor_of(keys)
        )
        seen = less_equal(opset.iota(count=keys), latest)
        added = [
            where(
                seen, reduce(opset.add, added, literal(0, dtype)), literal(dtype.limits[0], dtype)
            )
        ]
    total = reduce(opset.add, [*added, *filter(None, [bias])] or [literal(0, dtype)])
    return merge_heads(opset.attention(q, k, v, total, scale=scale_for(q, scale)))


@takes_attributes
def _self_attention(
    projected: Value,
    mask: Value | None,
    past: Value | None,
    bias: Value | None,
    *,
    num_heads: int = 0,
    unidirectional: int = 0,
    scale: float = 0,
    mask_filter_value: float = -10000,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    **others: object,
) -> list[Value]:
    """`projected` has the queries, keys and values side by side."""
    refuse(**others)
    check(projected.rank == 3, f"takes rank 3, not {projected.rank}")
    check(len(qkv_hidden_sizes) in (0, 3), "qkv_hidden_sizes must have three sizes")
    widths: Sequence[Size] = qkv_hidden_sizes or [projected.shape[-1] // 3] * 3
    q, k, v = (split_heads(part, num_heads) for part in chunks(projected, -1, widths))
    if past:
        k, v = (opset.concat(pick(past, 0, i), new, axis=2) for i, new in enumerate((k, v)))
    y = _attended(
        q,
        k,
        v,
        mask,
        bias,
        causal=bool(unidirectional),
        past=k.shape[2] - q.shape[2],
        scale=scale,
        penalty=mask_filter_value,
    )
    return [y, stack([k, v], 0)] if k.shape[-1] == v.shape[-1] else [y]


@translates("com.microsoft.Attention")
def attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_length: Value | None = None,
    **attributes: Any,
) -> list[Value]:
    projected = x @ weights + bias if bias else x @ weights
    return _self_attention(projected, mask, past, attention_bias, **attributes)


@translates("com.microsoft.QAttention")
def quantised_attention(
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    past: Value | None = None,
    **attributes: Any,
) -> list[Value]:
    x_scale, x_zero = scalar(x_scale), x_zero and scalar(x_zero)
    projected = matmul_to_float(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return _self_attention(projected, mask, past, None, **attributes)


@translates("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_k: Value | None = None,
    past_v: Value | None = None,
    past_length: Value | None = None,
    beams: Value | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0,
    mask_filter_value: float = -10000,
) -> list[Value]:
    refuse(past_sequence_length=past_length, cache_indirection=beams)
    parts = [x for x in (q, k, v) if x]
    if parts[-1].rank == 5:  # the last few, side by side in each head
        joined = moved_axis(parts.pop(), 2, 1)
        parts += (pick(joined, 3, i) for i in range(3 - len(parts)))
    check(len(parts) == 3, "needs queries, keys and values")
    is_projected = k is not None and k.rank == 4  # those of an encoder, which have their bias
    parts = [split_heads(x, num_heads) if x.rank == 3 else x for x in parts]
    cached = filter(None, (past_k, past_v))
    check(all(x.rank == 4 for x in (*parts, *cached)), "the ranks of its inputs do not fit")
    if bias:
        biases = chunks(bias, 0, [num_heads * x.shape[-1] for x in parts])
        for i, each in enumerate(biases[:1] if is_projected else biases):
            parts[i] += reshape(each, shape=(num_heads, 1, parts[i].shape[-1]))
    q, k, v = parts
    if past_k and past_v:
        k, v = opset.concat(past_k, k, axis=2), opset.concat(past_v, v, axis=2)
    y = _attended(
        q,
        k,
        v,
        mask,
        attention_bias,
        causal=bool(unidirectional),
        past=past_k.shape[2] if past_k and past_v else 0,
        scale=scale,
        penalty=mask_filter_value,
    )
    return [y, k, v]
