"""Attention with as many heads of keys as of queries."""

import math
from collections.abc import Sequence
from typing import Any

from opweld import opset
from opweld.dtypes import i64
from opweld.formats.common.size_operands import static
from opweld.formats.common.table import takes_attributes
from opweld.formats.onnx.microsoft.forms import (
    SINGLE,
    Form,
    Need,
    among,
    checked,
    fits,
    per_tensor,
    refuse,
    together,
)
from opweld.formats.onnx.microsoft.integer_products import matmul_to_float
from opweld.formats.onnx.table import Node, translates
from opweld.ir import Size, Value, check
from opweld.ir.sizes import least
from opweld.opset import as_dtype, less, literal, reshape, tensor_of, where
from opweld.opset.elementwise import is_within
from opweld.opset.indexing import checked_index, positions, stack
from opweld.opset.transformer import causal_mask, masked, merge_heads, split_heads
from opweld.opset.views import chunks, moved_axis, pick


def scale_for(q: Value, scale: float) -> float:
    return scale or 1 / math.sqrt(static(q.shape[-1:], "the size of a head")[0] or 1)


def _seen_keys(mask: Value, batch: Size, queries: Size, keys: Size) -> Value:
    """Which keys are visible. The mask is ones and zeros, or begins with each sample's length."""
    if mask.rank == 3:
        return less(0, reshape(mask, shape=(batch, 1, queries, keys)))
    if mask.rank == 2:
        is_dummy = opset.equal(tensor_of(mask.shape[1]), 1)  # one column masks nothing
        seen = opset.unsqueeze(opset.logical_or(less(0, mask), is_dummy), [1, 2])
        return opset.broadcast_to(seen, shape=(batch, 1, 1, keys))
    # The ends are alone, or are followed by the starts, or by offsets that only a GPU reads.
    count, mask = mask.shape[0], as_dtype(mask, i64)
    ends, starts = (
        reshape(opset.narrow(mask, axis=0, start=start, count=batch), shape=(batch, 1, 1, 1))
        for start in (0, least(count - batch, batch))
    )
    first = where(opset.equal(tensor_of(count), tensor_of(2 * batch)), starts, literal(0, i64))
    return is_within(opset.iota(count=keys), first, ends - 1)


@takes_attributes
def _attended(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    bias: Value | None,
    past: Size,
    *,
    unidirectional: int = 0,
    scale: float = 0,
    mask_filter_value: float = -10000,
) -> Value:
    (batch, heads, queries, _), keys, dtype = q.shape, k.shape[2], q.dtype
    q = checked(q, attention_bias=fits(bias, [(batch, 1), (heads, 1), queries, keys]))
    total, causal = literal(0, dtype), unidirectional == 1
    if mask:
        total = masked(_seen_keys(mask, batch, queries, keys), total, mask_filter_value)
    if causal:
        # As in ONNX Runtime, the last query sees every key, even if they outnumber the queries.
        query = positions((queries, 1), 0)
        latest = where(
            less(query, tensor_of(queries - 1)), query + tensor_of(past), tensor_of(keys)
        )
        total = masked(causal_mask(latest, keys), total, dtype.limits[0])
    if bias:
        total = total + bias if mask or causal else bias
    return merge_heads(opset.attention(q, k, v, total, scale=scale_for(q, scale)))


@takes_attributes
def _self_attention(
    projected: Value,
    mask: Value | None,
    past: Value | None,
    bias: Value | None,
    *,
    num_heads: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
    **attributes: Any,
) -> list[Value]:
    """`projected` has the queries, keys and values side by side."""
    refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    refuse(**{"a mask of rank 4": mask and mask.rank == 4})
    del rotary_embedding_dim  # only do_rotary reads it
    check(projected.rank == 3, f"takes rank 3, not {projected.rank}")
    check(len(qkv_hidden_sizes) in (0, 3), "qkv_hidden_sizes must have three sizes")
    batch, length, width = projected.shape
    widths: Sequence[Size] = qkv_hidden_sizes or [width // 3] * 3
    projected = checked(
        projected,
        weights=Need(among(width, sum(widths)), "must split into queries, keys and values"),
        past=fits(past, [2, batch, num_heads, None, widths[0] // max(num_heads, 1)]),
    )
    q, k, v = (split_heads(part, num_heads) for part in chunks(projected, -1, widths))
    if past:
        k, v = (opset.concat(pick(past, 0, i), new, axis=2) for i, new in enumerate((k, v)))
    if mask:
        keys, counts = k.shape[2], (batch, 2 * batch, 3 * batch + 2)
        forms: list[Form] = [[counts], [batch, keys], [(batch, 1), 1], [batch, length, keys]]
        mask = checked(mask, mask_index=fits(mask, *forms))
        if mask.rank == 1:  # an end may be past the keys, but not negative
            ends, rest = chunks(as_dtype(mask, i64), 0, [batch, mask.shape[0] - batch])
            ends = checked_index(opset.minimum(ends, tensor_of(keys)), size=keys + 1, wrap=False)
            mask = opset.concat(ends, rest, axis=0)
    y = _attended(q, k, v, mask, bias, k.shape[2] - q.shape[2], **attributes)
    return [y, stack([k, v], 0)] if k.shape[-1] == v.shape[-1] else [y]


def _projectable(x: Value, weights: Value, bias: Value | None) -> Value:
    check(weights.rank == 2, f"needs weights of rank 2, not {weights.rank}")
    return checked(x, bias=fits(bias, weights.shape[1:]))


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
    del past_length  # only past_present_share_buffer reads it
    projected = _projectable(x, weights, bias) @ weights
    projected = projected + bias if bias else projected
    return _self_attention(projected, mask, past, attention_bias, **attributes)


@translates("com.microsoft.QAttention")
def quantised_attention(
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask: Value | None = None,
    x_zero_point: Value | None = None,
    weight_zero_point: Value | None = None,
    past: Value | None = None,
    **attributes: Any,
) -> list[Value]:
    x = _projectable(x, weights, bias)
    x = checked(x, weight_scale=fits(weight_scale, *SINGLE, weights.shape[1:]))
    x_scale = per_tensor(x_scale, "input_scale")
    projected = matmul_to_float(x, weights, x_scale, weight_scale, x_zero_point, weight_zero_point)
    return _self_attention(projected + bias, mask, past, None, **attributes)


def _unpacked_heads(q: Value, k: Value | None, v: Value | None, heads: int) -> list[Value]:
    """An input of rank 5 has the last two or three of them side by side in each head."""
    parts = [x for x in (q, k, v) if x]
    ranks = tuple(x and x.rank for x in (q, k, v))
    layouts = ((3, 3, 3), (3, 4, 4), (3, 5, None), (5, None, None))
    check(ranks in layouts, f"queries, keys and values cannot have the ranks {list(ranks)}")
    if parts[-1].rank == 5:
        joined, count = parts.pop(), 3 - len(parts)
        joined = checked(joined, packed_input=fits(joined, [None, None, heads, count, None]))
        parts += (pick(moved_axis(joined, 2, 1), 3, i) for i in range(count))
    return [split_heads(x, heads) if x.rank == 3 else x for x in parts]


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
    node: Node,
    **attributes: Any,
) -> list[Value]:
    refuse(past_sequence_length=past_length, cache_indirection=beams)
    together(past_key=past_k, past_value=past_v)
    is_projected = k is not None and k.rank == 4  # an encoder's keys, with their bias already added
    q, k, v = parts = _unpacked_heads(q, k, v, num_heads)
    batch, _, length, features = q.shape
    widths = [num_heads * x.shape[-1] for x in parts]
    past = past_k.shape[2] if past_k and past_k.rank == 4 else 0
    keys = past + k.shape[2]
    parts[0] = checked(
        q,
        key=fits(k, [batch, num_heads, None, features]),
        value=fits(v, [*k.shape[:3], None]),
        bias=fits(bias, [sum(widths)]),
        past_key=fits(past_k, [batch, num_heads, None, features]),
        past_value=fits(past_v, [batch, num_heads, past, v.shape[3]]),
        # Without them, ONNX Runtime has nowhere to join the past and the new keys.
        present_key=Need(0 if node.wants(1) else -past, "must be an output if there is a past"),
        present_value=Need(0 if node.wants(2) else -past, "must be an output if there is a past"),
    )
    if mask:
        forms = [(batch, 3 * batch + 2)], [batch, keys], [batch, length, keys]
        mask = checked(mask, key_padding_mask=fits(mask, *forms))
    if bias:
        biases = chunks(bias, 0, widths)
        for i, each in enumerate(biases[:1] if is_projected else biases):
            parts[i] += reshape(each, shape=(num_heads, 1, parts[i].shape[-1]))
    q, k, v = parts
    if past_k and past_v:
        k, v = opset.concat(past_k, k, axis=2), opset.concat(past_v, v, axis=2)
    return [_attended(q, k, v, mask, attention_bias, past, **attributes), k, v]
