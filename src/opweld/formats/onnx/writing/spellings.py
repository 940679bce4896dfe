"""How operations are written in ONNX. A composite without a spelling is written as its body."""

from collections.abc import Callable
from typing import NamedTuple

import onnx

from opweld.dtypes import DType
from opweld.errors import Unsupported
from opweld.formats.onnx.writing.graph import GraphWriter
from opweld.ir import Definition, Operation, Value
from opweld.ir.printer import explain

Write = Callable[..., str]


class Spelling(NamedTuple):
    write: Write  # (writer, the operation, *operands, **attributes) -> the result's name
    since: int
    fits: Callable[[Operation], object]


SPELLINGS: dict[Definition[...], Spelling] = {}


def spells(
    *definitions: Definition[...], since: int = 0, fits: Callable[[Operation], object] = bool
) -> Callable[[Write], Write]:
    def register(write: Write) -> Write:
        SPELLINGS.update(dict.fromkeys(definitions, Spelling(write, since, fits)))
        return write

    return register


def element_type(dtype: DType) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(dtype.numpy)


def sole_use_of(x: Value, *definitions: Definition[...]) -> Operation | None:
    """The operation that makes `x`, if the node being written may take it in."""
    op = x.producer
    return op if op and op.definition in definitions and len(x.uses) == 1 else None


def need_opset(w: GraphWriter, op: Operation, oldest: int) -> None:
    if w.opset < oldest:
        raise Unsupported(explain(op, f"needs opset {oldest} or later"))
