"""Counting n-grams of integers."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from opweld import opset
from opweld.dtypes import Array, f32, i64
from opweld.errors import Unsupported
from opweld.formats.common.size_operands import check_unrolled
from opweld.formats.onnx.table import translates
from opweld.ir import Value, check
from opweld.ir.sizes import greatest, least
from opweld.opset import as_dtype, literal
from opweld.opset.indexing import filled, scatter


def _occurrences(rows: Value, grams: Array, gap: int) -> Value:
    """How often each gram occurs in each row, with its items `gap` apart."""
    size = rows.shape[1]
    starts = greatest(size - (grams.shape[1] - 1) * gap, 0)
    matches = (
        opset.equal(
            opset.narrow(rows, axis=1, start=least(i * gap, size), count=starts),
            literal(items, i64),
        )
        for i, items in enumerate(grams.T)
    )
    return opset.squeeze(
        opset.reduce_sum(as_dtype(reduce(opset.logical_and, matches), f32), axes=(1,)), [1]
    )


@translates("TfIdfVectorizer")
def count_ngrams(
    x: Value,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Value:
    if pool_strings:
        raise Unsupported("strings are not supported")
    check(x.rank in (1, 2) and mode in ("TF", "IDF", "TFIDF"), "needs rank 1 or 2, and a mode")
    check(ngram_counts and ngram_indexes and max_skip_count >= 0, "needs grams, and their places")
    check_unrolled(len(ngram_counts) ** 2 * (max_skip_count + 1) // 2, "items of grams")
    rows = opset.reshape(as_dtype(x, i64), shape=(*(x.shape[:-1] or (1,)), x.shape[-1], 1))
    counts = []
    for length, pool in enumerate(np.split(np.array(pool_int64s, np.int64), ngram_counts)[1:], 1):
        check(len(pool) % length == 0, f"its pool of {length}-grams is cut short")
        grams, total = (
            pool.reshape(-1, length),
            filled((rows.shape[0], len(pool) // length), 0, f32),
        )
        if min_gram_length <= length <= max_gram_length:
            gaps = range(1, 2 + max_skip_count * (length > 1))
            total = reduce(opset.add, (_occurrences(rows, grams, gap) for gap in gaps))
        counts.append(total)
    none, places = (
        filled((rows.shape[0], max(ngram_indexes) + 1), 0, f32),
        literal([ngram_indexes], i64),
    )
    y = scatter(none, places, opset.concat(*counts, axis=1), axis=1, combine="add")
    y = opset.minimum(y, 1) if mode == "IDF" else y
    y = y * literal(weights, f32) if weights and mode != "TF" else y
    return y if x.rank == 2 else opset.squeeze(y, [0])
