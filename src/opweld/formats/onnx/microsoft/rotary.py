"""Rotary embedding."""

from opweld import opset
from opweld.formats.common.size_operands import static
from opweld.formats.onnx.microsoft.forms import SINGLE, Need, among, checked, fits, refuse
from opweld.formats.onnx.table import translates
from opweld.ir import Value, check
from opweld.opset import as_dtype, reshape
from opweld.opset.indexing import checked_index
from opweld.opset.transformer import merge_heads, rotated_pairs, split_heads


def rotated(x: Value, places: Value, cos: Value, sin: Value, *, interleaved: int) -> Value:
    """`places` is [batch, length]. Features past twice the tables' width stay as they are."""
    check(cos.rank == sin.rank == places.rank == 2, "needs tables and positions of rank 2")
    places = checked(places, sin_cache=fits(sin, cos.shape))
    rows = checked_index(opset.unsqueeze(places, [1]), size=cos.shape[0], wrap=False)
    cos, sin = (opset.gather(as_dtype(table, x.dtype), rows, axis=0) for table in (cos, sin))
    return rotated_pairs(x, cos, sin, interleaved=interleaved == 1)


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
    refuse(scale=scale != 1)
    check(x.rank in (3, 4) and cos.rank == 2, "needs rank 3 or 4, and tables of rank 2")
    check(num_heads > 0 or not rotary_embedding_dim, "rotary_embedding_dim needs num_heads")
    heads = x
    if x.rank == 3:
        check(num_heads or cos.shape[1] != 0, "its tables are empty")
        heads = split_heads(
            x, num_heads or static([x.shape[2] // (2 * cos.shape[1])], "the heads")[0]
        )
    (batch, _, length, features), (rows, half) = heads.shape, cos.shape
    places = checked(
        places,
        position_ids=fits(places, *SINGLE, [batch, length]),
        cos_cache=Need(
            among(2 * half, rotary_embedding_dim or features),
            "must be half as wide as rotary_embedding_dim, or else as a head",
        ),
        input=Need(0 if is_packed_batching == 1 else rows - length, "is longer than cos_cache"),
    )
    if places.rank < 2:  # the first token's
        places = reshape(places, shape=(1, 1)) + opset.iota(count=length)
    y = rotated(heads, places, cos, sin, interleaved=interleaved)
    return merge_heads(y) if x.rank == 3 else y
