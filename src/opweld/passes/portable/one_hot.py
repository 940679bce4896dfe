"""The rule that turns a one-hot vector times a table into a gather."""

import numpy as np

from opweld.dtypes import INTEGERS, DType, i64
from opweld.ir import Value
from opweld.opset import (
    as_dtype,
    cast,
    equal,
    gather,
    iota,
    known_array,
    less,
    literal,
    logical_and,
    matmul,
    reshape,
    squeeze,
    where,
)
from opweld.opset.indexing import padded
from opweld.rewrite.rules import need, need_scalar, rule, rules_in


def _counts_up(classes: Value) -> bool:
    if set(classes.shape[:-1]) - {1}:
        return False
    while (op := classes.producer) and op.definition is reshape:
        classes = op.operands[0]
    array = known_array(classes)
    if array is None:
        return op is not None and op.definition is iota
    return np.array_equal(array.ravel(), np.arange(array.size))


@rule(
    lambda index, classes, table, *, to: matmul(cast(equal(index, classes), to=to), table),
    lambda index, classes, table, on, off: matmul(where(equal(index, classes), on, off), table),
)
def look_up_row(
    index: Value, classes: Value, table: Value, *, to: DType | None = None, **marks: Value
) -> Value:
    is_one_hot = not marks or (need_scalar(marks["on"]), need_scalar(marks["off"])) == (1, 0)
    need(is_one_hot, "the row is not a one among zeros")
    rows = known_array(table)
    need(rows is not None and rows.ndim == 2, "the table is not a constant matrix")
    assert rows is not None
    need(np.isfinite(rows).all(), "zero times an element of the table is not zero")
    need(index.dtype in INTEGERS and index.shape[-1:] == (1,), "a row has more than one index")
    need(classes.shape[-1:] == (len(rows),) and _counts_up(classes), "it is not one-hot")
    place = as_dtype(squeeze(index, [-1]), i64)
    is_class = logical_and(less(-1, place), less(place, len(rows)))
    return gather(padded(table, 0, 0, 1), where(is_class, place, literal(len(rows), i64)), axis=0)


RULES = rules_in(globals())
