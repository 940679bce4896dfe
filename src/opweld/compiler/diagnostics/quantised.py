"""Which quantised layers multiply integers, and why the others do not."""

from collections import defaultdict
from collections.abc import Iterator

from opweld import opset
from opweld.ir import Module, Operation
from opweld.opset.quantised import integer_conv, integer_matmul, is_dequantised
from opweld.passes.portable import qdq

_IN_FLOATS = (opset.matmul, opset.linear, opset.conv, opset.conv_transpose)
_MOST_NAMED = 4  # layers, for one reason


def quantised_layers(module: Module) -> Iterator[str]:
    """Lines of the report, for a module that is through the portable passes."""
    ops = list(module.walk())
    count = sum(op.definition in (integer_conv, integer_matmul) for op in ops)
    left = [
        op
        for op in ops
        if op.definition in _IN_FLOATS and any(map(is_dequantised, op.operands[:2]))
    ]
    if count or left:
        yield f"integers:  {count} of {count + len(left)} quantised products and convolutions"
    names = defaultdict[str, list[str]](list)
    for op in left:
        names[_reason(op)].append(f'"{op.location.nodes[0]}"' if op.location.nodes else op.name)
    for reason, layers in names.items():
        others = f" and {len(layers) - _MOST_NAMED} more" * (len(layers) > _MOST_NAMED)
        yield f"in floats: {reason}: {', '.join(layers[:_MOST_NAMED])}{others}"


def _reason(op: Operation) -> str:
    if not is_dequantised(op.operands[0]):
        return "the input is not quantised"
    if not is_dequantised(op.operands[1]):
        return "the weights are not quantised"
    if op.definition is opset.conv_transpose:
        return "transposed convolutions have no integer kernel"
    return qdq.objection(op)
