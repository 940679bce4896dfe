"""What the attention operators share. Heads are [batch, heads, length, features] throughout."""

import math

from opweld.dtypes import DType
from opweld.formats.common.size_operands import static
from opweld.ir import Value, check
from opweld.opset import literal, reshape, where
from opweld.opset.views import moved_axis


def split_heads(x: Value, count: int) -> Value:
    check(x.rank == 3 and count > 0, f"cannot split a tensor of rank {x.rank} into {count} heads")
    return moved_axis(reshape(x, shape=(*x.shape[:2], count, x.shape[2] // count)), 2, 1)


def merge_heads(y: Value) -> Value:
    batch, heads, length, features = y.shape
    return reshape(moved_axis(y, 1, 2), shape=(batch, length, heads * features))


def scale_for(q: Value, scale: float) -> float:
    return scale or 1 / math.sqrt(static(q.shape[-1:], "the size of a head")[0] or 1)


def penalties(seen: Value, amount: float, dtype: DType) -> Value:
    amount = amount if amount == -math.inf else max(amount, dtype.limits[0])
    return where(seen, literal(0, dtype), literal(amount, dtype))
