"""Which kernel computes an operation: lowering, fusion and layout all ask here."""

import itertools
import typing
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Literal, NamedTuple, TypeVar

from opweld.dtypes import REAL, DType
from opweld.ir import Definition, Operation
from opweld.kernels.core.declaration import (
    ANY_RANK,
    Attribute,
    Declaration,
    Device,
    Port,
    Request,
    Tensor,
    choose,
)
from opweld.kernels.core.formats import Format

F = TypeVar("F", bound=Callable[..., Any])


class Form(Enum):
    """How a kernel is called. Attributes always follow, by keyword."""

    ELEMENT = auto()  # (*operand values) -> value; fuses with anything. See `Group.tables`
    POINT = auto()  # (point, *operand views) -> value; fuses with what follows it
    REDUCTION = auto()  # (total, value) -> total; the loop nest does the rest
    ANCHOR = auto()  # (out, *operand views); element-wise work fuses into its `out.store`
    WHOLE = auto()  # (out, *operand views); stands alone, and may have several `out.results`
    UPDATE = auto()  # like WHOLE, but `out` is the memory of the first operand, which it changes
    VIEW = auto()  # (layout) -> layout, or None if it needs dense memory; emits no code
    LAUNCHES = auto()  # (launches, out, *operands); lists the launches of a GPU's kernels


class Takes(NamedTuple):
    """What a kernel accepts for one operand or its result. With no format, any strides do.

    With `pitched`, it may be a slice of a tensor in the format, such as some of NHWC's channels.
    """

    format: Format | None = None
    shape: tuple[int, ...] = ANY_RANK
    dtype: DType | Literal["variant's", "any"] = "variant's"
    pitched: bool = False

    def port(self, name: str, variant: DType, *, dynamic: bool = False) -> Port:
        named: dict[object, DType | None] = {"variant's": variant, "any": None}
        dtype = self.dtype if isinstance(self.dtype, DType) else named[self.dtype]
        layout = (self.format or Format.ND, self.format is None, self.shape)
        return Port(name, dtype, *layout, "dynamic" if dynamic else "required", self.pitched)


AGNOSTIC, ANY_DTYPE = Takes(), Takes(dtype="any")


@dataclass(frozen=True)
class Kernel:
    """One kernel variant: a function that emits code, and what it is declared to accept."""

    emit: Callable[..., Any]
    form: Form
    declaration: Declaration
    cost: int  # rough cycles per vector, for a kernel that a loop nest calls
    # For a point kernel that nothing fused with: called like a whole one, and true if it emitted.
    alone: Callable[..., bool] | None = None
    serial: int = field(default_factory=itertools.count().__next__)


KERNELS: dict[Definition[...], list[Kernel]] = defaultdict(list)
_BEYOND_DTYPES: set[Definition[...]] = set()  # those with a kernel that looks at more than dtypes
_by_dtypes: dict[tuple[object, ...], Kernel | None] = {}


def declare(
    definition: Definition[...],
    dtypes: Iterable[DType],
    inputs: Sequence[Takes] = (),
    output: Takes = AGNOSTIC,
    values: Mapping[str, Any] | None = None,
    device: Device = Device.CPU,
) -> list[Declaration]:
    """A kernel variant for each dtype. Operands past the last of `inputs` take any strides."""
    names = [*definition.operand_names, *filter(None, [definition.variadic])]
    ports = list(zip(names, itertools.chain(inputs, itertools.repeat(AGNOSTIC)), strict=False))
    attributes = tuple(
        Attribute(name, _type_name(definition.annotations.get(name)), (values or {}).get(name))
        for name in definition.defaults
    )
    return [
        Declaration(
            tuple(takes.port(n, dtype, dynamic=n == definition.variadic) for n, takes in ports),
            output.port("out", dtype),
            attributes,
            device,
        )
        for dtype in sorted(dtypes, key=lambda dtype: dtype.code)
    ]


def _type_name(annotation: Any) -> str:
    names = {float: "float", bool: "bool", str: "string", DType: "string", tuple: "listInt"}
    return names.get(typing.get_origin(annotation) or annotation, "int")


def kernel(
    definition: Definition[...],
    form: Form,
    *,
    dtypes: Iterable[DType] = REAL,
    inputs: Sequence[Takes] = (),
    output: Takes = AGNOSTIC,
    values: Mapping[str, Any] | None = None,
    device: Device = Device.CPU,
    cost: int = 1,
    alone: Callable[..., bool] | None = None,
) -> Callable[[F], F]:
    """Register a kernel. `values` are attribute values that it requires. Later kernels win ties."""

    def register(emit: F) -> F:
        declarations = declare(definition, dtypes, inputs, output, values, device)
        KERNELS[definition][:0] = [Kernel(emit, form, each, cost, alone) for each in declarations]
        if values or any(takes.shape != ANY_RANK for takes in (*inputs, output)):
            _BEYOND_DTYPES.add(definition)
        _by_dtypes.clear()
        return emit

    return register


def kernels_on(device: Device, definition: Definition[...]) -> list[Kernel]:
    return [each for each in KERNELS.get(definition, []) if each.declaration.device is device]


def request_of(op: Operation, formats: Sequence[Format | None] = ()) -> Request:
    operands = itertools.zip_longest(op.operands, formats)
    inputs = [Tensor(x.dtype, x.shape, format) for x, format in operands]
    return Request(inputs, Tensor(*op.results[0].type), op.attributes)


def _select(kernels: Sequence[Kernel], request: Request) -> Kernel | None:
    place = choose([each.declaration for each in kernels], request)
    return None if place is None else kernels[place]


def find(op: Operation) -> Kernel | None:
    """The kernel that `reselect` chose, or else the best for any layout."""
    definition = op.definition
    if isinstance(op.kernel, Kernel) or definition not in KERNELS:
        return typing.cast(Kernel | None, op.kernel)
    if definition in _BEYOND_DTYPES:
        return _select(KERNELS[definition], request_of(op))
    key = (definition, *[value.type.dtype for value in (*op.operands, *op.results)])
    if key not in _by_dtypes:
        _by_dtypes[key] = _select(KERNELS[definition], request_of(op))
    return _by_dtypes[key]


def reselect(op: Operation, formats: Sequence[Format | None]) -> None:
    """Choose again, now that layouts are known. The form must stay, as fusion relied on it."""
    first = kernel_of(op)
    candidates = [each for each in KERNELS[op.definition] if each.form is first.form]
    if any(each.emit is not first.emit for each in candidates):
        op.kernel = _select(candidates, request_of(op, formats))


def form_of(op: Operation) -> Form | None:
    found = find(op)
    return found.form if found else None


def kernel_of(op: Operation) -> Kernel:
    found = find(op)
    assert found is not None, f"{op} reached code generation without a kernel"
    return found
