"""Attention and rotary embedding. Heads are [batch, heads, length, features] throughout."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

from opweld import opset
from opweld.dtypes import DType, i64
from opweld.errors import Unsupported
from opweld.formats.integers import scalar, size_in, static
from opweld.formats.onnx.attributes import takes_attributes
from opweld.formats.onnx.microsoft.quantised import matmul_to_float
from opweld.formats.onnx.translation import translates
from opweld.ir import Size, Value, check
from opweld.ir.sizes import greatest, least
from opweld.opset import as_dtype, less, less_equal, literal, reshape, tensor_of, where
from opweld.opset.elementwise import is_within
from opweld.opset.indexing import checked_index, padded, positions, stack
from opweld.opset.views import chunks, flattened, moved_axis, pick, provided

_LATER_INPUTS = ("k_scale", "v_scale", "q_norm_weight", "k_norm_weight", "query_seqlens")


def _refuse(**options: object) -> None:
    for name, given in options.items():
        if given:
            raise Unsupported(f"{name} is not supported")


def _heads(x: Value, count: int) -> Value:
    check(x.rank == 3 and count > 0, f"cannot split a tensor of rank {x.rank} into {count} heads")
    return moved_axis(reshape(x, shape=(*x.shape[:2], count, x.shape[2] // count)), 2, 1)


def _merged(y: Value) -> Value:
    batch, heads, length, features = y.shape
    return reshape(moved_axis(y, 1, 2), shape=(batch, length, heads * features))


def _scale_for(q: Value, scale: float) -> float:
    return scale or 1 / math.sqrt(static(q.shape[-1:], "the size of a head")[0] or 1)


def _penalty(seen: Value, amount: float, dtype: DType) -> Value:
    return where(seen, literal(0, dtype), literal(max(amount, dtype.limits[0]), dtype))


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
    added = [_penalty(_seen_keys(mask, batch, queries, keys), penalty, dtype)] if mask else []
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
    return _merged(opset.attention(q, k, v, total, scale=_scale_for(q, scale)))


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
    _refuse(**others)
    check(projected.rank == 3, f"takes rank 3, not {projected.rank}")
    check(len(qkv_hidden_sizes) in (0, 3), "qkv_hidden_sizes must have three sizes")
    widths: Sequence[Size] = qkv_hidden_sizes or [projected.shape[-1] // 3] * 3
    q, k, v = (_heads(part, num_heads) for part in chunks(projected, -1, widths))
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
    _refuse(past_sequence_length=past_length, cache_indirection=beams)
    parts = [x for x in (q, k, v) if x]
    if parts[-1].rank == 5:  # the last few, side by side in each head
        joined = moved_axis(parts.pop(), 2, 1)
        parts += (pick(joined, 3, i) for i in range(3 - len(parts)))
    check(len(parts) == 3, "needs queries, keys and values")
    is_projected = k is not None and k.rank == 4  # those of an encoder, which have their bias
    parts = [_heads(x, num_heads) if x.rank == 3 else x for x in parts]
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


def _rotated(x: Value, places: Value, cos: Value, sin: Value, *, interleaved: int) -> Value:
    """`places` is [batch, length]. Features past twice the tables' width stay as they are."""
    check(cos.rank == sin.rank == places.rank == 2, "needs tables and positions of rank 2")
    half, rows = (
        cos.shape[1],
        checked_index(opset.unsqueeze(places, [1]), size=cos.shape[0], wrap=False),
    )
    cos, sin = (opset.gather(as_dtype(table, x.dtype), rows, axis=0) for table in (cos, sin))
    turning, rest = chunks(x, 3, [2 * half, x.shape[3] - 2 * half])
    axis = 4 if interleaved else 3
    pairs = reshape(turning, shape=(*x.shape[:3], *((half, 2) if interleaved else (2, half))))
    a, b = (pick(pairs, axis, i) for i in (0, 1))
    y = reshape(stack([a * cos - b * sin, b * cos + a * sin], axis), shape=turning.shape)
    return y if rest.shape[3] == 0 else opset.concat(y, rest, axis=3)


@translates("com.microsoft.RotaryEmbedding")
def rotary_embedding(
    x: Value,
    places: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1,
    is_packed_batching: int = 0,
) -> Value:
    _refuse(scale=scale != 1)
    check(x.rank in (3, 4) and cos.rank == 2, "needs rank 3 or 4, and tables of rank 2")
    if rotary_embedding_dim:
        cos, sin = (
            opset.narrow(y, axis=1, start=0, count=rotary_embedding_dim // 2) for y in (cos, sin)
        )
    heads = x
    if x.rank == 3:
        check(num_heads or cos.shape[1] != 0, "its tables are empty")
        heads = _heads(x, num_heads or static([x.shape[2] // (2 * cos.shape[1])], "the heads")[0])
    if places.rank < 2:  # the first token's
        places = reshape(places, shape=(1, 1)) + opset.iota(count=heads.shape[2])
    y = _rotated(heads, places, cos, sin, interleaved=interleaved)
    return _merged(y) if x.rank == 3 else y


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
    _refuse(**dict(zip(_LATER_INPUTS, later, strict=False)))
    _refuse(**{name: x != "NONE" and x for name, x in others.items() if "epsilon" not in name})
    check(min(num_heads, kv_num_heads) > 0, "needs at least one head")
    check(
        all(x.rank == 4 for x in (past_k, past_v, bias) if x), "needs a past and a bias of rank 4"
    )
    if k and v:
        q, k, v = _heads(q, num_heads), _heads(k, kv_num_heads), _heads(v, kv_num_heads)
    else:
        counts = [num_heads, kv_num_heads, kv_num_heads]
        q, k, v = chunks(_heads(q, sum(counts)), 1, counts)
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
        q, k = (_rotated(x, turns, cos, sin, interleaved=rotary_interleaved) for x in (q, k))
    capacity = greatest(longest, past_k.shape[2] if past_k else 0, 0)
    k, v = _cached(past_k, k, starts, capacity), _cached(past_v, v, starts, capacity)
    place, key = reshape(places, shape=(batch, 1, 1, length, 1)), opset.iota(count=capacity)
    seen = less(key, reshape(ends, shape=(batch, 1, 1, 1, 1)))
    seen = opset.logical_and(seen, less_equal(key, place)) if causal else seen
    if local_window_size >= 0:
        seen = opset.logical_and(seen, less(place - local_window_size, key))
    groups, mask = (kv_num_heads, num_heads // kv_num_heads), _penalty(seen, -math.inf, dtype)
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
    y = _capped_attention(queries, keys, values, mask, _scale_for(q, scale), softcap, sink)
    if bias or local_window_size >= 0:  # either can hide every key from a query
        sees_any = less(dtype.limits[0], opset.reduce_max(mask, axes=(-1,)))
        y = where(sees_any, y, literal(0, dtype))
    return [_merged(reshape(y, shape=(batch, num_heads, length, y.shape[-1]))), k, v]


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
