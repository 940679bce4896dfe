"""Rotary position embedding."""

from opweld import opset
from opweld.formats.onnx.table import translates
from opweld.ir import Value, check
from opweld.ir.requirements import require_equal
from opweld.opset.transformer import merge_heads, rotated_pairs, split_heads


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
    for table in (cos, sin):
        require_equal(2 * table.shape[-1], turning, "the angles turn {} features, not {}")
    cos, sin = (opset.unsqueeze(table, [1]) for table in (cos, sin))
    y = rotated_pairs(heads, cos, sin, interleaved=bool(interleaved))
    return merge_heads(y) if x.rank == 3 else y
