"""Replacing each operation that has no kernel with ones that do."""

from collections.abc import Callable
from typing import Any

import opweld.kernels  # noqa: F401  (fills the registry)
from opweld import opset
from opweld.dsl.target import Tiling
from opweld.dtypes import i32
from opweld.errors import Unsupported
from opweld.ir import Composite, Definition, Module, Operation, Trait, Value
from opweld.ir.printer import explain
from opweld.ir.sizes import estimate
from opweld.kernels.declaration import verdicts
from opweld.kernels.registry import KERNELS, find, request_of
from opweld.opset import packed, quantised, views
from opweld.opset.callbacks import call_python
from opweld.opset.folding import FoldingBuilder
from opweld.opset.indexing import padded

_NARROW = 64  # columns, which about make one block


def _matmul(tiling: Tiling, a: Value, b: Value) -> Value:
    columns, rows = b.shape[-1], (*a.shape[:-1], *b.shape[:-2])
    if set(rows) == {1} and b.dtype.is_float and not opset.is_fixed(b):  # packing would cost more
        matrix = opset.swap_last(opset.reshape(b, shape=b.shape[-2:]))
        vector = opset.mv(matrix, opset.reshape(a, shape=a.shape[-1:]))
        return opset.reshape(vector, shape=(*(1,) * (max(a.rank, b.rank) - 1), columns))
    if (op := a.producer) and op.definition is opset.transpose:
        # The tile reads rows. One transpose is cheaper than a gather for each block of columns.
        is_by_columns = op.attributes["perm"][-1] != a.rank - 1 and estimate(columns) > _NARROW
        a = views.copy(a, order=tuple(range(a.rank))) if is_by_columns else a
    width = tiling.width_for(b.dtype, columns if isinstance(columns, int) else 0)
    return packed.packed_matmul(a, packed.pack(b, width=width), columns=columns)


def _conv(tiling: Tiling, x: Value, w: Value, *, groups: int, **geometry: Any) -> Value:
    if groups > 1 and w.shape[:2] == (groups, 1):
        taps = opset.transpose(opset.squeeze(w, [1]), perm=(*range(1, w.rank - 1), 0))
        return packed.depthwise_conv(x, views.copy(taps, order=tuple(range(taps.rank))), **geometry)
    panels = packed.pack(packed.filter_matrices(w, groups), width=tiling.width(w.dtype))
    return packed.packed_conv(x, panels, filters=w.shape, groups=groups, **geometry)


def _integer_matmul(tiling: Tiling, a: Value, b: Value) -> Value:
    odd = a.shape[-1] - a.shape[-1] // 2 * 2
    pairs = packed.paired(padded(b, -2, 0, odd), -2)
    panels = packed.pack(pairs, width=tiling.width(i32))
    return packed.paired_matmul(padded(a, -1, 0, odd), panels, columns=b.shape[-1])


def _integer_conv(tiling: Tiling, x: Value, w: Value, *, groups: int, **geometry: Any) -> Value:
    channels = w.shape[1]
    if odd := channels - channels // 2 * 2:
        by_group = opset.reshape(x, shape=(x.shape[0], groups, channels, *x.shape[2:]))
        even = views.with_size(x.shape, 1, groups * (channels + odd))
        x, w = opset.reshape(padded(by_group, 2, 0, odd), shape=even), padded(w, 1, 0, odd)
    pairs = packed.paired(w, 1)
    panels = packed.pack(packed.filter_matrices(pairs, groups), width=tiling.width(i32))
    return packed.paired_conv(x, panels, filters=pairs.shape, groups=groups, **geometry)


_LOWERINGS: dict[Definition[...], Callable[..., Value]] = {
    opset.matmul: _matmul,
    opset.conv: _conv,
    quantised.integer_matmul: _integer_matmul,
    quantised.integer_conv: _integer_conv,
}


def lower(module: Module, tiling: Tiling) -> None:
    while pending := [op for op in module.body.walk() if _lacks_kernel(op)]:
        for op in pending:
            with FoldingBuilder.at(op):
                op.result.replace_with(_replacement(op, tiling))
            op.erase()


def _lacks_kernel(op: Operation) -> bool:
    if op.definition.is_structural and not op.definition.is_built_in:
        raise Unsupported(explain(op, "has no kernel, so a rule must replace it"))
    return not op.definition.is_structural and find(op) is None


def _replacement(op: Operation, tiling: Tiling) -> Value:
    definition = op.definition
    if definition in _LOWERINGS:
        return _LOWERINGS[definition](tiling, *op.operands, **op.attributes)
    if isinstance(definition, Composite):
        return definition.expand(op.operands, op.attributes)
    if definition.has(Trait.PYTHON):
        return call_python(op)
    candidates = [each.declaration for each in KERNELS.get(definition, [])]
    reasons = f"\n{verdicts(candidates, request_of(op))}" if candidates else ""
    raise Unsupported(explain(op, f"there is no kernel for {op.result.dtype}") + reasons)
