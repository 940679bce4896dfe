"""Merging products that share their left operand, such as those for Q, K and V.

Their weights are joined when they are prepared, and each result becomes a slice of one product's.
"""

from collections import defaultdict
from itertools import takewhile

from opweld import opset
from opweld.ir import Location, Module, Operation, Trait, Value
from opweld.ir.sizes import estimate, product
from opweld.opset.few_bits import BlockMatrix
from opweld.opset.folding import FoldingBuilder
from opweld.opset.indexing import filled
from opweld.opset.views import chunks
from opweld.rewrite.log import Log

_MOST = 4  # in one product, since all results then live as long as the last
_FEW_ROWS = 8  # for which a launch costs more than a pass over the result


def merge_products(module: Module, log: Log) -> None:
    siblings: dict[object, list[Operation]] = defaultdict(list)
    for op in module.walk():
        if op.definition in (opset.matmul, opset.linear) and _gains(op):
            matrix = BlockMatrix.of(op.operands[1])
            siblings[op.block, op.operands[0], matrix and matrix.kind].append(op)
    for ops in siblings.values():
        for start in range(0, len(ops) - 1, _MOST):
            if not log.is_full:
                _merge(ops[start : start + _MOST], log)


def _gains(op: Operation) -> bool:
    x, *weights = op.operands
    if not (weights[0].rank == 2 and all(map(opset.is_fixed, weights)) and _is_private(weights[0])):
        return False
    users = [user.definition for user in op.result.users]
    has_epilogue = any(user.has(Trait.ELEMENTWISE) for user in users)
    would_be_copied = any(user.is_structural for user in users)
    return not would_be_copied and (
        not has_epilogue or estimate(product(x.shape[:-1])) <= _FEW_ROWS
    )


def _is_private(w: Value) -> bool:
    """Whether nothing else needs these weights, which would then be kept twice."""
    op = w.producer
    if op is None or len(w.uses) > 1:
        return False
    return not op.definition.has(Trait.VIEW) or _is_private(op.operands[0])


def _merge(ops: list[Operation], log: Log) -> None:
    first, weights = ops[0], [op.operands[1] for op in ops]
    x, widths = first.operands[0], [w.shape[1] for w in weights]
    builder = FoldingBuilder.at(first)
    builder.location = location = Location.merge(op.location for op in ops)
    assert first.block is not None
    ready = set(takewhile(lambda op: op is not first, first.block))
    for op in ops:
        for weight in op.operands[1:]:
            _hoist(weight, first, ready)
    with builder:
        w = _side_by_side(weights)
        if any(op.definition is opset.linear for op in ops):
            biases = (
                op.operands[2] if op.definition is opset.linear else filled((width,), 0, x.dtype)
                for op, width in zip(ops, widths, strict=True)
            )
            y = opset.linear(x, w, opset.concat(*biases, axis=0))
        else:
            y = x @ w
        parts = chunks(y, -1, widths)
    log.add("merge_products", [op.name for op in ops], [first.name], location)
    for op, part in zip(ops, parts, strict=True):
        op.replace_with([part])


def _side_by_side(weights: list[Value]) -> Value:
    if not (matrices := list(filter(None, map(BlockMatrix.of, weights)))):
        return opset.concat(*weights, axis=1)
    planes = zip(*(matrix.planes for matrix in matrices), strict=True)
    return matrices[0]._replace(planes=tuple(opset.concat(*x, axis=0) for x in planes)).decoded()


def _hoist(weight: Value, before: Operation, ready: set[Operation]) -> None:
    op = weight.producer
    if op and op.block and op.block is before.block and op not in ready:
        for operand in op.operands:
            _hoist(operand, before, ready)
        op.block.insert(op, before)
        ready.add(op)
