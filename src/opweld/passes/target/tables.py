"""Looking up rows in a quantised table first, and dequantising only those."""

from opweld import opset
from opweld.dtypes import u8
from opweld.ir import Module, Trait, Value, current_builder
from opweld.ir.sizes import estimate, product
from opweld.opset import gather, reshape, swap_last
from opweld.opset.bitwise import bit_and, bit_cast
from opweld.opset.few_bits import from_bytes, in_bytes, repeat_blocks
from opweld.opset.folding import FoldingBuilder
from opweld.opset.indexing import checked_index
from opweld.opset.quantised import dequantise
from opweld.opset.views import moved_axis
from opweld.passes.portable.simplify import remove_dead_code

_STEPS = 4  # of element-wise work between a table and its quantised values, at most


def look_up_first(module: Module) -> None:
    lookups = [op for op in module.walk() if op.definition is gather]
    found = [
        op for op in lookups if opset.is_fixed(op.operands[0]) and _is_quantised(op.operands[0])
    ]
    for op in found:
        (table, indices), axis = op.operands, op.attributes["axis"]
        with FoldingBuilder.at(op):
            op.replace_with([_rows(table, indices, axis)])
    if found:
        remove_dead_code(module)


def _is_quantised(x: Value, steps: int = _STEPS) -> bool:
    op = x.producer
    if op is None or op.definition is dequantise or x.dtype.is_narrow:
        return op is not None
    if op.definition is opset.cast and op.operands[0].dtype.bytes == 1 < x.dtype.bytes:
        return True
    is_plain = op.definition.has(Trait.ELEMENTWISE) and not op.definition.has(Trait.MAY_FAULT)
    whole = (each for each in op.operands if each.shape == x.shape)
    return is_plain and steps > 0 and any(_is_quantised(each, steps - 1) for each in whole)


def _rows(x: Value, indices: Value, axis: int) -> Value:
    """`gather`, moved above what computes `x`."""
    op, builder = x.producer, current_builder()
    assert op is not None

    def of_operand(each: Value) -> Value:
        shape = (1,) * (x.rank - each.rank) + each.shape
        if shape[axis] == x.shape[axis]:
            return _rows(reshape(each, shape=shape), indices, axis)
        return reshape(each, shape=(*shape[:axis], *(1,) * indices.rank, *shape[axis + 1 :]))

    if op.definition is repeat_blocks:
        (numbers,), along = op.operands, op.attributes["axis"]
        if along == axis:
            block = checked_index(indices, size=x.shape[axis]) / op.attributes["block"]
            return gather(numbers, block, axis=axis)
        along += (indices.rank - 1) * (along > axis)
        return repeat_blocks(gather(numbers, indices, axis=axis), **op.attributes | {"axis": along})
    if op.definition.has(Trait.ELEMENTWISE) and (op.definition is opset.cast or _is_quantised(x)):
        operands = list(map(of_operand, op.operands))
        with FoldingBuilder(builder.block, builder.before, op.location):  # halves round as before
            return op.definition(*operands, **op.attributes)
    if x.dtype.bits in (2, 4) and x.rank > 1 and estimate(product(x.shape)):
        return _packed_rows(x, indices, axis)
    return gather(x, indices, axis=axis)


def _packed_rows(x: Value, indices: Value, axis: int) -> Value:
    """A constant has a byte for each element, so the table is packed when weights are prepared."""
    if axis == x.rank - 1:
        return moved_axis(_packed_rows(swap_last(x), indices, axis - 1), -1, axis - 1)
    bits = x.dtype.bits
    table = in_bytes(bit_and(bit_cast(x, u8), (1 << bits) - 1), bits)
    return bit_cast(from_bytes(gather(table, indices, axis=axis), bits, x.shape[-1]), x.dtype)
