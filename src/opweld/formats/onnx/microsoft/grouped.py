"""Attention in which several queries share keys, and each sample has its own length of cache."""

import math

from opweld import opset
from opweld.dtypes import i64
from opweld.formats.integers import size_in
from opweld.formats.onnx.microsoft.heads import (
    merge_heads,
    penalties,
    refuse,
    scale_for,
    split_heads,
)
from opweld.formats.onnx.microsoft.rotary import rotated
from opweld.formats.onnx.translation import translates
from opweld.ir import Size, Value, check
from opweld.ir.sizes import greatest
from opweld.opset import as_dtype, less, less_equal, literal, reshape, tensor_of, where
from opweld.opset.indexing import checked_index, padded
from opweld.opset.views import chunks, flattened, pick

_LATER_INPUTS = ("k_scale", "v_scale", "q_norm_weight", "k_norm_weight", "query_seqlens")


def _cached(past: Value | None, new: Value, starts: Value, capacity: Size) -> Value:
    """For each sample, its past up to its start, then the new rows, then zeros."""
    batch, heads, length, features = new.shape
    rows = padded(opset.concat(past, new, axis=2) if past else new, 2, 0, 1)
    count, place, start = (
        rows.shape[2],
        opset.iota(count=capacity),
        reshape(starts, shape=(batch, 1, 1)),
    )
    old = tensor_of(count - 1 - length)
    source = where(
        less(place, start), place, opset.minimum(place - start + old, tensor_of(count - 1))
    )
    first = reshape(opset.iota(count=batch * heads), shape=(batch, heads, 1)) * tensor_of(count)
    return opset.gather(
        reshape(rows, shape=(batch * heads * count, features)), first + source, axis=0
    )


@translates("com.microsoft.GroupQueryAttention")
def group_query_attention(
    q: Value,
    k: Value | None,
    v: Value | None,
    past_k: Value | None,
    past_v: Value | None,
    last_places: Value,
    total: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    position_ids: Value | None = None,
    bias: Value | None = None,
    sinks: Value | None = None,
    *later: Value | None,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    softcap: float = 0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    causal: int = 1,
    **others: object,
) -> list[Value]:
    refuse(**dict(zip(_LATER_INPUTS, later, strict=False)))
    refuse(**{name: x != "NONE" and x for name, x in others.items() if "epsilon" not in name})
    check(min(num_heads, kv_num_heads) > 0, "needs at least one head")
    check(
        all(x.rank == 4 for x in (past_k, past_v, bias) if x), "needs a past and a bias of rank 4"
    )
    if k and v:
        q, k, v = (
            split_heads(q, num_heads),
            split_heads(k, kv_num_heads),
            split_heads(v, kv_num_heads),
        )
    else:
        counts = [num_heads, kv_num_heads, kv_num_heads]
        q, k, v = chunks(split_heads(q, sum(counts)), 1, counts)
    (batch, _, length, _), dtype, longest = q.shape, q.dtype, size_in(total)
    ends = reshape(as_dtype(last_places, i64), shape=(batch, 1)) + 1
    # A first prompt may be padded on the right. Later tokens follow each sample's own past.
    is_first = opset.equal(tensor_of(longest), tensor_of(length))
    starts = where(is_first, literal(0, i64), ends - tensor_of(length))
    starts = checked_index(starts, size=(past_k.shape[2] if past_k else 0) + 1, wrap=False)
    places = starts + opset.iota(count=length)
    if do_rotary:
        check(cos and sin, "do_rotary needs the tables of cosines and sines")
        assert cos and sin
        turns = places
        if position_ids:  # of which a first prompt reads only the first, and counts on from it
            turns = where(is_first, pick(flattened(position_ids), 0, 0) + places, position_ids)
        q, k = (rotated(x, turns, cos, sin, interleaved=rotary_interleaved) for x in (q, k))
    capacity = greatest(longest, past_k.shape[2] if past_k else 0, 0)
    k, v = _cached(past_k, k, starts, capacity), _cached(past_v, v, starts, capacity)
    place, key = reshape(places, shape=(batch, 1, 1, length, 1)), opset.iota(count=capacity)
    seen = less(key, reshape(ends, shape=(batch, 1, 1, 1, 1)))
    seen = opset.logical_and(seen, less_equal(key, place)) if causal else seen
    if local_window_size >= 0:
        seen = opset.logical_and(seen, less(place - local_window_size, key))
    groups, mask = (kv_num_heads, num_heads // kv_num_heads), penalties(seen, -math.inf, dtype)
    if bias:
        bias = padded(
            opset.broadcast_to(bias, shape=(batch, num_heads, *bias.shape[2:])),
            3,
            0,
            capacity - bias.shape[3],
        )
        mask = where(seen, reshape(bias, shape=(batch, *groups, length, capacity)), mask)
    queries, keys, values = (
        reshape(q, shape=(batch, *groups, *q.shape[2:])),
        opset.unsqueeze(k, [2]),
        opset.unsqueeze(v, [2]),
    )
    sink = (
        reshape(sinks, shape=(*groups, 1, 1))
        if sinks
        else literal(0, dtype)
        if smooth_softmax > 0
        else None
    )
    y = _capped_attention(queries, keys, values, mask, scale_for(q, scale), softcap, sink)
    if bias or local_window_size >= 0:  # either can hide every key from a query
        sees_any = less(dtype.limits[0], opset.reduce_max(mask, axes=(-1,)))
        y = where(sees_any, y, literal(0, dtype))
    return [merge_heads(reshape(y, shape=(batch, num_heads, length, y.shape[-1]))), k, v]


def _capped_attention(
    q: Value, k: Value, v: Value, mask: Value, scale: float, softcap: float, sink: Value | None
) -> Value:
    """A `sink` is one more score, of a key whose value is zero."""
    if not softcap and sink is None:
        return opset.attention(q, k, v, mask, scale=scale)
    scores = q @ opset.swap_last(k) * scale
    scores = (opset.tanh(scores / softcap) * softcap if softcap else scores) + mask
    if sink:
        scores = opset.concat(
            scores, opset.broadcast_to(sink, shape=(*scores.shape[:-1], 1)), axis=-1
        )
    return opset.narrow(opset.softmax(scores, axes=(-1,)), axis=-1, start=0, count=k.shape[-2]) @ v
