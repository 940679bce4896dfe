"""How a program's weights are stored, and which of them take more room than in the model."""

from collections import Counter
from collections.abc import Iterable, Iterator

from opweld.dtypes import i8, i16
from opweld.ir import Module, Operation, Trait, Value
from opweld.ir.sizes import estimate, product
from opweld.kernels.core.group import Group
from opweld.opset import constant, packed
from opweld.opset.control import fused

_LARGE = 1 << 16  # bytes of a weight that is worth naming


def _size(x: Value) -> int:
    return estimate(product(x.shape)) * x.dtype.bytes


def _readers(x: Value) -> Iterator[tuple[Operation, Value]]:
    """The operations that read it, past views and inside groups, and what they know it as."""
    for op in x.users:
        if op.definition.has(Trait.VIEW):
            yield from _readers(op.result)
        elif op.definition is fused:
            yield from _readers(Group(op).leaves[op.operands.index(x)])
        else:
            yield op, x


def _form(weight: Value) -> str:
    for op, x in _readers(weight):
        is_panels = x.rank >= 3 and x is not op.operands[0]
        if is_panels and "encoding" in op.attributes:
            return f"{op.attributes['encoding']} blocks"
        if is_panels and op.definition in (
            packed.dot_matmul,
            packed.dot_conv,
            packed.dot_depthwise,
        ):
            return (i16 if op.operands[0].dtype is i16 else i8).full_name
    return weight.dtype.full_name


def bytes_by_form(constants: Iterable[Operation]) -> Counter[str]:
    sizes = Counter[str]()
    for op in constants:
        sizes[_form(op.result)] += _size(op.result)
    return sizes


def expanded_weights(preparation: Module) -> list[str]:
    """The large weights that preparing converts to wider floats, in words."""
    sources: dict[Value, Value] = {}  # the largest constant that each value comes from
    for op in preparation.body:
        known = [sources[x] for x in op.operands if x in sources]
        for result in op.results if known or op.definition is constant else ():
            sources[result] = max(known, key=_size, default=result)
    return [
        f"{source.name or 'a constant'} from {source.dtype.full_name} to {x.dtype.full_name}"
        for x in preparation.outputs
        if (source := sources.get(x)) and x.dtype.is_float and _size(x) >= _LARGE
        if source.dtype.bits < x.dtype.bits and _size(source) < _size(x)
    ]
