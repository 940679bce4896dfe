"""Static quantisation in QDQ form: float operators between DequantizeLinear and QuantizeLinear.

A runtime fuses each such group into an integer kernel, so bytes pass from layer to layer.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from opweld import opset
from opweld.dtypes import Array, f32, u8
from opweld.formats.onnx.writing.verbatim import node, operator_of
from opweld.ir import Module, Operation, TensorType, Value
from opweld.model import Model
from opweld.quantisation.calibration import Grid, calibrated
from opweld.quantisation.layers import Layer, name_of
from opweld.quantisation.samples import Feeds
from opweld.quantisation.weights import PRODUCTS, contents, is_finite, is_weight

_CLIPS = (opset.relu, opset.maximum, opset.minimum)
_POOLS = (opset.average_pool, opset.padded_average_pool)
_LARGEST_BIAS = 2**30  # in steps, which leaves room in an int32 for the sum


def static_layers(
    module: Module, samples: Sequence[Feeds], compiled: Callable[[Module], Model], bits: int
) -> list[Layer]:
    """Only outside control flow, where activations can be observed."""
    layers = {op: _chain(op) for op in module.body if _is_layer(op, bits)}
    if not layers:
        return []
    feeding = _feeding(module, layers)
    between = {op: _chain(op) for op in module.body if _passes_bytes(op) and op.result in feeding}
    inputs = [op.operands[0] for op in layers]
    results = [ops[-1].result for ops in (layers | between).values() if ops[-1].result in feeding]
    grids = calibrated(module, list(dict.fromkeys(inputs + results)), samples, compiled)
    found = [
        Layer(name_of(op), "", ops, partial(_between, grids[ops[-1].result]))
        for op, ops in between.items()
    ]
    for op, ops in layers.items():
        form = f"static 8-bit {'convolution' if op.definition is opset.conv else 'product'}"
        weights, bias = contents(op.operands[1]), _bias(ops)
        build = partial(_layer, grids[op.operands[0]], weights, bias, grids.get(ops[-1].result))
        found.append(Layer(name_of(op), form, ops, build))
    return found


def _is_layer(op: Operation, bits: int) -> bool:
    """Products over sequences have outliers, which one scale for a whole tensor cannot hold."""
    is_dense = op.definition in PRODUCTS and op.result.rank == 2 and bits == 8
    if not (is_dense or op.definition is opset.conv):
        return False
    x, *fixed = op.operands
    is_float = x.dtype is f32 and not opset.is_fixed(x)
    has_weights = is_float and is_weight(fixed[0]) and all(map(opset.is_fixed, fixed))
    return has_weights and all(is_finite(contents(each)) for each in fixed)


def _passes_bytes(op: Operation) -> bool:
    """Whether runtimes have an integer kernel for it, though it has no weights."""
    if op.definition is opset.mean:
        return op.result.rank == 4 and op.attributes["axes"] == (2, 3) and op.result.dtype is f32
    joins = op.definition in (opset.add, opset.concat, opset.max_pool, *_POOLS)
    return joins and op.result.dtype is f32 and not any(map(opset.is_fixed, op.operands))


def _chain(op: Operation) -> list[Operation]:
    """The operation, with the bias and the clipping that its integer kernel includes."""
    ops = [op]
    while len(ops[-1].result.uses) == 1:
        ((user, place),) = ops[-1].result.uses
        others = user.operands[1:]
        if place or user.block is not op.block:
            break
        if user.definition is opset.bias_add and ops[-1].definition is opset.conv:
            joins = opset.is_fixed(others[0]) and is_finite(contents(others[0]))
        else:
            joins = user.definition in _CLIPS and all(
                opset.is_fixed(x) and not x.rank for x in others
            )
        if not joins:
            break
        ops.append(user)
    return ops


def _feeding(module: Module, layers: dict[Operation, list[Operation]]) -> set[Value]:
    """The values that some layer depends on. Rounding any other would only add error."""
    values: set[Value] = set()
    for op in reversed(list(module.body)):
        if op in layers or not values.isdisjoint(op.results):
            values.update(op.operands)
    return values


def _bias(ops: Sequence[Operation]) -> Array | None:
    biased = (op for op in ops if op.definition in (opset.linear, opset.bias_add))
    return next((contents(op.operands[-1]) for op in biased), None)


def _grid_of(x: Value) -> Grid | None:
    """The grid that a value has been rounded to already."""
    if not x.producer or operator_of(x.producer) != "DequantizeLinear":
        return None
    return Grid(*map(contents, x.producer.operands[1:]))


def _dequantised(codes: Value, scale: Array, zero_point: Array, **axis: int) -> Value:
    parameters = opset.constant(value=scale), opset.constant(value=zero_point)
    return node(TensorType(f32, codes.shape), "DequantizeLinear", codes, *parameters, **axis)


def _rounded(x: Value, grid: Grid) -> Value:
    parameters = (opset.constant(value=each) for each in grid)
    return _dequantised(node(TensorType(u8, x.shape), "QuantizeLinear", x, *parameters), *grid)


def _weights(array: Array, scales: Array, dtype: type[np.integer], axis: int) -> Value:
    steps = np.rint(np.moveaxis(array, axis, -1) / scales.astype(np.float64))
    codes = opset.constant(value=np.ascontiguousarray(np.moveaxis(steps, -1, axis), dtype))
    return _dequantised(codes, scales, np.zeros(len(scales), dtype), axis=axis)


def _layer(
    given: Grid, weights: Array, bias: Array | None, result: Grid | None, *ops: Operation
) -> Value:
    head, x = ops[0], ops[0].operands[0]
    grid, axis = _grid_of(x) or given, 0 if head.definition is opset.conv else 1
    peaks = np.abs(np.moveaxis(weights, axis, 0)).reshape(weights.shape[axis], -1).max(1)
    least = 0 if bias is None else np.abs(bias) / grid.scale / _LARGEST_BIAS
    # A filter that is all but dead must still have a scale, and one in which its bias fits.
    tiny = np.finfo(np.float32).tiny / np.minimum(grid.scale, 1)
    scales = np.maximum(np.maximum(peaks / 127, least), tiny).astype(np.float32)
    operands = [x if _grid_of(x) else _rounded(x, grid), _weights(weights, scales, np.int8, axis)]
    shifts = [] if bias is None else [_weights(bias, scales * grid.scale, np.int32, 0)]
    y = head.definition(*operands, *shifts * (head.definition is opset.linear), **head.attributes)
    for op in ops[1:]:
        y = op.definition(y, *(shifts if op.definition is opset.bias_add else op.operands[1:]))
    return _rounded(y, result) if result else y


def _between(grid: Grid, *ops: Operation) -> Value:
    """Bytes that come in go out as bytes. A maximum is one of them, so it keeps their grid."""
    given, y = [_grid_of(x) for x in ops[0].operands], ops[-1].result
    if not all(given):
        return y
    kept = given[0] if len(ops) == 1 and ops[0].definition is opset.max_pool else None
    return _rounded(y, kept or grid)
