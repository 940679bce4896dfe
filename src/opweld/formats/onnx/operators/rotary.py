"""Rotary position embedding."""

from opweld import opset
from opweld.formats.onnx.table import translates
from opweld.ir import Size, Value, check
from opweld.opset.transformer import merge_heads, rotated_pairs, split_heads


def _angles(table: Value, turning: Size) -> Value:
    """With one angle for each pair of features. Reshaping checks sizes that only a call knows."""
    given = 2 * table.shape[-1]
    may_fit = not isinstance(difference := given - turning, int) or difference == 0
    check(may_fit, f"the angles turn {given} features, not {turning}")
    return opset.reshape(table, shape=(*table.shape[:-1], turning // 2))


@translates("RotaryEmbedding")
def rotary_embedding(
    x: Value,
    cos: Value,
    sin: Value,
    places: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    """The standard's body computes each half by itself, and then has to copy them together."""
    check(x.rank in (3, 4), f"needs rank 3 or 4, not {x.rank}")
    heads = split_heads(x, num_heads) if x.rank == 3 else x
    if places:
        cos, sin = (opset.gather(table, places, axis=0) for table in (cos, sin))
    check(cos.rank == sin.rank == 3, "needs an angle for each sample, position and pair")
    turning = rotary_embedding_dim or heads.shape[-1]
    cos, sin = (opset.unsqueeze(_angles(table, turning), [1]) for table in (cos, sin))
    y = rotated_pairs(heads, cos, sin, interleaved=bool(interleaved))
    return merge_heads(y) if x.rank == 3 else y
