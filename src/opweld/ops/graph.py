"""Builds the IR module for one `Graph` of an operator."""

from __future__ import annotations

from typing import TYPE_CHECKING

from opweld import opset
from opweld.backend.target import Target
from opweld.dsl.layout import Layout
from opweld.dtypes import DType, i64
from opweld.ir import Definition, Symbol, TensorType, Value, build_module, current_builder
from opweld.ir.sizes import RunTimeFloat
from opweld.opset.elementwise import conj
from opweld.store.kernel_pack import Graph, Twist

if TYPE_CHECKING:
    from opweld.compiler.driver import Compilation


def compilation(graph: Graph, target: Target) -> Compilation:
    # Imported here so that loading a pack needs no compiler.
    from opweld.compiler.driver import Compilation
    from opweld.passes.target.layout import CallingConvention, any_strides

    definition: Definition[...] = getattr(opset, graph.operator)

    def body(*inputs: Value) -> Value:
        attributes = dict(graph.attributes)
        for name, bits in zip(graph.floats, inputs[len(graph.shapes) :], strict=False):
            symbol = Symbol(name, signed=True)
            current_builder().create(opset.read_size, [bits], defines=[symbol])
            attributes[name] = RunTimeFloat(symbol)
        operands = map(_apply_twist, graph.twists[:-1], inputs)
        return _apply_twist(graph.twists[-1], definition(*operands, **attributes))

    operands = zip(definition.operand_names, graph.dtypes, graph.shapes, strict=True)
    inputs = {
        name: TensorType(DType.named(dtype), tuple(map(_size, shape)))
        for name, dtype, shape in operands
    }
    inputs |= dict.fromkeys(graph.floats, TensorType(i64, ()))
    inputs["out"] = build_module(inputs, body).outputs[0].type
    module, layouts = build_module(inputs, body), {}
    for i, (_, shape) in enumerate(inputs.values()):
        order = graph.order if len(graph.order) == len(shape) else None
        is_dense = graph.dense and i in (0, len(inputs) - 1)
        layouts[i] = Layout.dense(shape, order) if is_dense else any_strides(shape, order)
    return Compilation(module, target, 1, calling=CallingConvention(layouts, {0: len(inputs) - 1}))


def _apply_twist(twist: Twist, x: Value) -> Value:
    x = -x if twist.negated else x
    return conj(x) if twist.conjugated else x


def _size(size: int | str) -> int | Symbol:
    return size if isinstance(size, int) else Symbol(size)
