"""Which kernel computes an operation, and what it accepts: lowering, fusion and layout ask."""

import itertools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, TypeVar

from opweld.dtypes import ALL, DType
from opweld.ir import Definition, Operation

F = TypeVar("F", bound=Callable[..., Any])


class Form(Enum):
    """How a kernel is called. Attributes always follow, by keyword."""

    ELEMENT = auto()  # (*operand values) -> value; fuses with anything
    POINT = auto()  # (point, *operand views) -> value; fuses with what follows it
    REDUCTION = auto()  # (total, value) -> total; the loop nest does the rest
    ANCHOR = auto()  # (out, *operand views); element-wise work fuses into its `out.store`
    WHOLE = auto()  # (out, *operand views); stands alone
    VIEW = auto()  # (layout) -> layout, or None if it needs dense memory; emits no code


class Format(Enum):
    """How a tensor must lie in memory. An output of ANY format follows the operands' order."""

    ANY = auto()
    ND = auto()
    CHANNELS_LAST = auto()

    def order(self, rank: int) -> tuple[int, ...]:
        return (0, *range(2, rank), 1) if self is Format.CHANNELS_LAST else tuple(range(rank))


@dataclass(frozen=True)
class Kernel:
    emit: Callable[..., Any]
    form: Form
    dtypes: frozenset[DType]  # of the result
    inputs: tuple[Format, ...]  # operands past the last take ANY
    output: Format
    cost: int  # rough cycles per vector, for a kernel that a loop nest calls
    serial: int = field(default_factory=itertools.count().__next__)


KERNELS: dict[Definition[...], list[Kernel]] = defaultdict(list)


def kernel(
    definition: Definition[...],
    form: Form,
    *,
    dtypes: frozenset[DType] = ALL,
    inputs: tuple[Format, ...] = (),
    output: Format = Format.ANY,
    cost: int = 1,
) -> Callable[[F], F]:
    def register(emit: F) -> F:
        KERNELS[definition].append(Kernel(emit, form, dtypes, inputs, output, cost))
        return emit

    return register


def find(op: Operation) -> Kernel | None:
    """The kernel that accepts the operation. Of several, the last for the fewest dtypes wins."""
    accepting = [k for k in reversed(KERNELS.get(op.definition, [])) if op.result.dtype in k.dtypes]
    return min(accepting, key=lambda k: len(k.dtypes), default=None)


def form_of(op: Operation) -> Form | None:
    found = find(op)
    return found.form if found else None


def kernel_of(op: Operation) -> Kernel:
    found = find(op)
    assert found is not None, f"{op} reached code generation without a kernel"
    return found
