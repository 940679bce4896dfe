"""Keeping float16 and bfloat16 weights in 16 bits, even those that a float32 model casts."""

from opweld.dtypes import DType, bf16, f16, f32
from opweld.ir import Operation, Trait, Value
from opweld.ir.composite import composite_with
from opweld.opset.elementwise import as_dtype, cast
from opweld.opset.indexing import concat, gather, pad
from opweld.opset.sources import is_fixed, known_array, literal
from opweld.opset.views import copy

HALVES = (f16, bf16)


def _moved(op: Operation) -> list[Value]:
    """The operands whose elements make up the result, if the operation only moves elements."""
    if op.definition is pad:
        fill = known_array(op.operands[1])
        return [op.operands[0]] if fill is not None and not any(fill.tobytes()) else []
    if op.definition is concat:
        return list(op.operands)
    is_move = op.definition.has(Trait.VIEW) or op.definition in (copy, gather)
    return [op.operands[0]] if is_move else []


def stored_dtype(w: Value) -> DType:
    """The dtype that the model keeps these weights in."""
    op = w.producer
    if op is None or w.dtype is not f32 or not is_fixed(w):
        return w.dtype
    if op.definition is cast and op.operands[0].dtype in HALVES:
        return op.operands[0].dtype
    dtypes = set(map(stored_dtype, _moved(op)))
    return dtypes.pop() if len(dtypes) == 1 else f32


def as_stored(w: Value) -> Value:
    """The same numbers in their `stored_dtype`."""
    op, dtype = w.producer, stored_dtype(w)
    if op is None or dtype is w.dtype:
        return w
    if op.definition is cast:
        return op.operands[0]
    moved = list(map(as_stored, _moved(op)))
    others = [literal(0, dtype)] if op.definition is pad else op.operands[len(moved) :]
    return op.definition(*moved, *others, **op.attributes)


@composite_with(Trait.INTERNAL | Trait.TRANSIENT)
def widen(halves: Value) -> Value:
    return cast(halves, to=f32)


def in_computed_dtype(w: Value) -> Value:
    """For a kernel that cannot read halves. They are widened in each call, and so stay small."""
    return widen(w) if w.dtype in HALVES else w


@composite_with(Trait.INTERNAL)
def as_half(sums: Value, *, to: DType) -> Value:
    """Unlike a cast, it rounds only where its node ends, so a bias is added to the whole sums."""
    return cast(sums, to=to)


def as_result(sums: Value, dtype: DType) -> Value:
    """A layer's sums, in the dtype of its result."""
    is_wider = dtype in HALVES and sums.dtype is f32
    return as_half(sums, to=dtype) if is_wider else as_dtype(sums, dtype)
