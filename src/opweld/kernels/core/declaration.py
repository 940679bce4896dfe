"""What a kernel variant accepts, and the choice among kernel variants."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Literal, NamedTuple

from opweld.dsl.layout import Layout
from opweld.dtypes import DType
from opweld.ir import Shape
from opweld.kernels.core.formats import Format

ANY_RANK, ANY_SIZE = (-2,), -1


class Device(StrEnum):
    """A kind of device, by PyTorch's name for it."""

    CPU = "cpu"
    CUDA = "cuda"


class Tensor(NamedTuple):
    """An operand or a result, as selection sees it. It has no memory format until layout."""

    dtype: DType
    shape: Shape
    format: Format | None = None


class Request(NamedTuple):
    inputs: Sequence[Tensor | None]
    output: Tensor | None
    attributes: Mapping[str, Any]
    device: Device = Device.CPU


@dataclass(frozen=True)
class Port:
    """An input or an output. A `dtype` of None is any, and an `agnostic` one takes any strides."""

    name: str
    dtype: DType | None
    format: Format = Format.ND
    agnostic: bool = True
    shape: tuple[int, ...] = ANY_RANK
    param_type: Literal["required", "optional", "dynamic"] = "required"
    pitched: bool = False  # it also takes a slice of a tensor in its format

    def takes(self, layout: Layout) -> bool:
        order = self.format.order(len(layout.shape))
        return (
            self.agnostic or layout.is_dense(order) or (self.pitched and layout.is_pitched(order))
        )

    def __str__(self) -> str:
        mark = {"required": "", "optional": "?", "dynamic": "*"}[self.param_type]
        layout = "FormatAgnostic" if self.agnostic else self.format
        return f"{self.name}{mark}: {_named(self.dtype)}{_listed(self.shape)} {layout}"

    def mismatches(self, given: Tensor | None) -> Iterator[str]:
        """Why it rejects `given`. A memory format that a copy can convert is no reason."""
        if given is None:
            if self.param_type == "required":
                yield f"{self.name}: paramType is required, but it is missing"
            return
        if self.dtype not in (None, given.dtype):
            yield f"{self.name}: dtype is {_named(given.dtype)}, not {_named(self.dtype)}"
        if self.shape != ANY_RANK and (
            len(self.shape) != len(given.shape)
            or any(
                n not in (ANY_SIZE, size) for n, size in zip(self.shape, given.shape, strict=True)
            )
        ):
            yield f"{self.name}: shape is {_listed(given.shape)}, not {_listed(self.shape)}"
        if given.format is Format.PANELS and self.format is not Format.PANELS:
            yield f"{self.name}: format is {given.format}, which is blocked, not {self.format}"

    def conversion(self, given: Tensor | None) -> str:
        if given is None or given.format is None or self.agnostic:
            return ""
        fits = given.format.fits(self.format, len(given.shape))
        return "" if fits else f"{self.name}: format is {given.format}, not {self.format}"


class Attribute(NamedTuple):
    """`type` is the name of its type in a manifest. A `value` of None matches any."""

    name: str
    type: str
    value: Any = None


@dataclass(frozen=True)
class Declaration:
    inputs: tuple[Port, ...]
    output: Port
    attributes: tuple[Attribute, ...]
    device: Device = Device.CPU

    def __str__(self) -> str:
        pinned = (f"{a.name}={a.value}" for a in self.attributes if a.value is not None)
        place = "" if self.device is Device.CPU else f" on {self.device}"
        return f"({', '.join([*map(str, self.inputs), *pinned])}) -> {self.output}{place}"

    @property
    def specificity(self) -> int:
        """How many constraints it has."""
        ports = (*self.inputs, self.output)
        return sum(attribute.value is not None for attribute in self.attributes) + sum(
            (port.dtype is not None)
            + (not port.agnostic)
            + (port.shape != ANY_RANK)
            + sum(size >= 0 for size in port.shape)
            for port in ports
        )

    def input_ports(self, count: int) -> list[Port]:
        """The port of each of `count` operands. A dynamic one takes all that remain."""
        return [self.inputs[min(i, len(self.inputs) - 1)] for i in range(count)]

    def _pairs(self, request: Request) -> list[tuple[Port, Tensor | None]]:
        pairs = list(zip(self.input_ports(len(request.inputs)), request.inputs, strict=True))
        pairs += [(port, None) for port in self.inputs[len(pairs) :]]
        return [*pairs, (self.output, request.output)] if request.output else pairs

    def mismatch(self, request: Request) -> str:
        """The first field that rules it out, if one does."""
        if request.device is not self.device:
            return f"device is {request.device}, not {self.device}"
        for port, given in self._pairs(request):
            for reason in port.mismatches(given):
                return reason
        for name, _, value in self.attributes:
            if value is not None and (actual := request.attributes.get(name)) != value:
                return f"{name}: value is {actual}, not {value}"
        return ""

    def conversions(self, request: Request) -> list[str]:
        return list(filter(None, (port.conversion(given) for port, given in self._pairs(request))))


def choose(candidates: Sequence[Declaration], request: Request) -> int | None:
    """The index of the best: fewest conversions, then most specific, then first listed."""
    accepting = (i for i, candidate in enumerate(candidates) if not candidate.mismatch(request))
    return min(
        accepting,
        key=lambda i: (len(candidates[i].conversions(request)), -candidates[i].specificity),
        default=None,
    )


def verdicts(candidates: Sequence[Declaration], request: Request) -> str:
    """Each candidate, and why it won or lost."""
    place, lines = choose(candidates, request), []
    for i, candidate in enumerate(candidates):
        converted = "; ".join(candidate.conversions(request))
        if i == place:
            verdict = "chosen" + (f", with a conversion: {converted}" if converted else "")
        elif place is None or candidate.mismatch(request):
            verdict = candidate.mismatch(request)
        elif len(candidate.conversions(request)) > len(candidates[place].conversions(request)):
            verdict = converted
        elif candidate.specificity < candidates[place].specificity:
            verdict = "less specific"
        else:
            verdict = "as specific, but listed later"
        lines.append(f"{'*' if i == place else ' '} {candidate}\n      {verdict}")
    return "\n".join(lines)


def _named(dtype: DType | None) -> str:
    return dtype.full_name if dtype else "any"


def _listed(shape: Shape) -> str:
    return f"[{','.join(map(str, shape))}]"
