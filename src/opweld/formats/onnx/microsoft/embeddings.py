"""Looking up tokens and their positions."""

import math
from collections.abc import Callable

from opweld import opset
from opweld.dtypes import f64, i32, i64
from opweld.formats.common.size_operands import size_in, static
from opweld.formats.onnx.microsoft.forms import checked, fits, per_tensor, together
from opweld.formats.onnx.table import translates
from opweld.ir import Value, check
from opweld.opset import as_dtype, gather, less, literal, reshape, tensor_of, where
from opweld.opset.elementwise import widened
from opweld.opset.indexing import checked_index, filled, positions
from opweld.opset.quantised import dequantise

# A tensor as it is stored, and what turns any of its elements into floats.
Stored = tuple[Value, Callable[[Value], Value]]


def _embedded(
    tokens: Value,
    segments: Value | None,
    places: Value | None,
    mask: Value | None,
    tables: dict[str, Stored],
    epsilon: float,
) -> list[Value]:
    """The normalised sum, each sample's count of tokens, and the sum itself."""
    stored = {name: table for name, (table, _) in tables.items()}
    words = stored["word_embedding"]
    check(tokens.rank == words.rank == 2, "needs tokens and tables of rank 2")
    check(not segments or "segment_embedding" in tables, "segment_ids needs segment_embedding")
    (batch, length), hidden = tokens.shape, words.shape[1]
    tokens = checked(
        tokens,
        segment_ids=fits(segments, tokens.shape),
        position_ids=fits(places, [(batch, 1), length]),
        mask=fits(mask, tokens.shape),
        **{
            name: fits(table, [hidden] if name in ("gamma", "beta") else [None, hidden])
            for name, table in stored.items()
        },
    )

    def rows(name: str, indices: Value) -> Value:
        table, to_floats = tables[name]
        indices = checked_index(indices, size=table.shape[0], wrap=False)
        return to_floats(gather(table, indices, axis=0))

    total = rows("word_embedding", tokens)
    total += rows("position_embedding", places or opset.iota(count=length))
    if "segment_embedding" in tables:
        total += rows("segment_embedding", segments or literal(0, i64))
    gain, shift = (to_floats(x) for x, to_floats in (tables["gamma"], tables["beta"]))
    seen = as_dtype(opset.equal(mask, 1), i32) if mask else filled(tokens.shape, 0, i32)
    lengths = opset.squeeze(opset.reduce_sum(seen, axes=(-1,)), [-1])
    return [opset.layer_norm(total, gain, shift, axes=(-1,), eps=epsilon), lengths, total]


_TABLES = ("word_embedding", "position_embedding", "segment_embedding", "gamma", "beta")


@translates("com.microsoft.EmbedLayerNormalization")
def embed_layer_norm(
    tokens: Value,
    segments: Value | None,
    words: Value,
    place_table: Value,
    segment_table: Value | None,
    gain: Value,
    shift: Value,
    mask: Value | None = None,
    places: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Value]:
    del mask_index_type  # only ONNX Runtime's shape inference reads it
    given = zip(_TABLES, (words, place_table, segment_table, gain, shift), strict=True)
    tables: dict[str, Stored] = {name: (table, widened) for name, table in given if table}
    y, lengths, total = _embedded(tokens, segments, places, mask, tables, epsilon)
    return [as_dtype(y, words.dtype), lengths, as_dtype(total, words.dtype)]


def _quantised(quantised: Value, scale: Value, zero_point: Value) -> Stored:
    return quantised, lambda picked: dequantise(picked, per_tensor(scale), per_tensor(zero_point))


@translates("com.microsoft.QEmbedLayerNormalization")
def quantised_embed_layer_norm(
    tokens: Value,
    segments: Value | None,
    words: Value,
    place_table: Value,
    segment_table: Value | None,
    gain: Value,
    shift: Value,
    mask: Value | None,
    *parameters: Value | None,
    epsilon: float = 1e-12,
) -> list[Value]:
    """`parameters` are the five tables' scales, and then their zero points."""
    check(len(parameters) == 10, "needs a scale and a zero point for each table")
    together(segment_ids=segments, segment_embedding=segment_table)
    tables, stored = {}, (words, place_table, segment_table, gain, shift)
    for name, *parts in zip(_TABLES, stored, parameters[:5], parameters[5:], strict=True):
        together(**dict(zip((name, f"{name}_scale", f"{name}_zero_point"), parts, strict=True)))
        if all(parts):
            tables[name] = _quantised(*filter(None, parts))
    return _embedded(tokens, segments, None, mask, tables, epsilon)[:2]


@translates("com.microsoft.RelativePositionBias")
def relative_position_bias(
    table: Value, queries: Value, keys: Value, *, max_distance: int, is_bidirectional: int = 0
) -> Value:
    """T5's. The table has the shape [buckets, heads], but holds its elements head by head."""
    check(table.rank == 2, f"needs a table of rank 2, not {table.rank}")
    buckets, heads = static(table.shape, "the size of the table")
    each_way = buckets // 2 if is_bidirectional else buckets
    exact = each_way // 2  # nearer keys have a bucket each, and the rest share on a log scale
    check(
        0 < exact < max_distance, f"{buckets} buckets do not fit a max_distance of {max_distance}"
    )
    shape = (size_in(queries), size_in(keys))
    ahead = opset.iota(count=sum(shape)) - tensor_of(shape[0])
    distance = opset.absolute(ahead) if is_bidirectional else opset.maximum(-ahead, 0)
    growth = opset.log(as_dtype(opset.maximum(distance, exact), f64) / exact)
    steps = growth * ((each_way - exact) / math.log(max_distance / exact)) + 1e-9  # ties go up
    bucket = opset.minimum(opset.minimum(distance, exact) + as_dtype(steps, i64), each_way - 1)
    bucket = where(less(0, ahead), bucket + each_way, bucket) if is_bidirectional else bucket
    by_offset = gather(reshape(table, shape=(1, heads, buckets)), bucket, axis=2)
    offsets = positions(shape, 1) - positions(shape, 0) + tensor_of(shape[0])
    return gather(by_offset, offsets, axis=2)
