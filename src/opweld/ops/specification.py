"""An operator's specification: an operation from `opset`, its arrangement and its defaults."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

import opweld.kernels  # noqa: F401  (fills the registry)
from opweld import opset
from opweld.dtypes import FLOATS, DType
from opweld.errors import Error, Status
from opweld.ir import Definition
from opweld.kernels.core.declaration import Attribute, Declaration, Device, Port
from opweld.kernels.core.registry import declare, kernels_on
from opweld.ops.arrange.interpreter import Strided
from opweld.ops.arrange.roles import Arrangement, Ints
from opweld.store.kernel_pack import to_json

MATH_MODES = ("keep_dtype", "allow_fp32_down_precision")
REQUIRED = inspect.Parameter.empty


@dataclass(frozen=True, eq=False)
class Specification:
    """
    Attributes:
        defaults: of attributes and optional operands. A function computes the default from the
            operands' shapes, when the argument is None or left out.
        positional: the parameters that need no keyword, if they are not just the operands.
        lowered_dtypes: the dtypes to offer if the operation has no kernel of its own.
        non_negative: attributes that the C export checks, because it cannot run the type rule.
        replace_inputs: may return other shapes to compute with, after the given ones are validated.
    """

    name: str
    arrangement: Arrangement
    summary: str = ""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    positional: Sequence[str] = ()
    lowered_dtypes: frozenset[DType] = FLOATS
    has_math: bool = False
    non_negative: Sequence[str] = ()
    replace_inputs: Callable[[list[Strided]], list[Strided] | None] | None = None

    @cached_property
    def definition(self) -> Definition[...]:
        definition: Definition[...] = getattr(opset, self.name)
        return definition

    @cached_property
    def operands(self) -> list[str]:
        return self.definition.operand_names

    @property
    def variants(self) -> list[Declaration]:
        """The CPU's variants. Every operator has some."""
        return self.variants_on(Device.CPU)

    @cache  # noqa: B019  (the catalogue keeps every specification alive anyway)
    def variants_on(self, device: Device) -> list[Declaration]:
        declared = [kernel.declaration for kernel in kernels_on(device, self.definition)]
        if device is Device.CPU and not declared:
            declared = declare(self.definition, self.lowered_dtypes)
        return list(map(self._with_operator_options, declared))

    def _with_operator_options(self, declaration: Declaration) -> Declaration:
        inputs = (
            replace(port, param_type="optional") if port.name in self.defaults else port
            for port in declaration.inputs
        )
        math = [Attribute("math", "string")] * self.has_math
        return replace(
            declaration, inputs=tuple(inputs), attributes=(*declaration.attributes, *math)
        )

    @cached_property
    def dtype_operands(self) -> list[int]:
        """The operands whose dtype picks the variant."""
        ports = zip(*(variant.inputs for variant in self.variants), strict=True)
        variety = [len({port.dtype for port in each}) for each in ports]
        return [i for i, count in enumerate(variety) if count == max(variety)]

    @cached_property
    def dtypes(self) -> list[DType]:
        found = {variant.inputs[self.dtype_operands[0]].dtype for variant in self.variants}
        return [dtype for dtype in DType if dtype in found]

    @cached_property
    def signature(self) -> inspect.Signature:
        defaults = dict.fromkeys(self.operands, REQUIRED) | self.definition.defaults
        for name, default in self.defaults.items():
            defaults[name] = None if name in self.operands or callable(default) else default
        defaults |= {"out": None} | ({"math": MATH_MODES[0]} if self.has_math else {})
        first, parameter = list(self.positional or self.operands), inspect.Parameter
        return inspect.Signature(
            [
                parameter(name, kind, default=defaults[name])
                for names, kind in (
                    (first, parameter.POSITIONAL_OR_KEYWORD),
                    ([name for name in defaults if name not in first], parameter.KEYWORD_ONLY),
                )
                for name in names
            ]
        )

    def takes_tuple(self, attribute: str) -> bool:
        return typing.get_origin(self.definition.annotations.get(attribute)) is tuple

    def attributes(self, given: Mapping[str, Any], shapes: Sequence[Ints]) -> dict[str, Any]:
        """Fill in the defaults. A single number means one axis, or a value for all spatial axes."""
        attributes = {}
        for name, own_default in self.definition.defaults.items():
            default: Callable[..., Any] | Any = self.defaults.get(name, own_default)
            value = given.get(name)
            if value is None:
                value = default(*shapes) if inspect.isfunction(default) else default
            if value is REQUIRED:
                raise Error(f"{name} is missing", Status.MISSING_ARGUMENT)
            if self.takes_tuple(name) and hasattr(value, "__index__"):
                value = (value,) * (1 if name == "axes" else max(len(shapes[0]) - 2, 0))
            attributes[name] = value
        return attributes


def _port(port: Port) -> dict[str, Any]:
    return {
        "name": port.name,
        "dtype": port.dtype.full_name if port.dtype else None,
        "format": str(port.format),
        "paramType": port.param_type,
        "shape": list(port.shape),
    } | ({"format_match_mode": "FormatAgnostic"} if port.agnostic else {})


def declared(declaration: Declaration) -> dict[str, Any]:
    """The declaration as the JSON that manifests store."""
    return {
        "device": str(declaration.device),
        "inputs": list(map(_port, declaration.inputs)),
        "outputs": [_port(declaration.output)],
        "attrs": [
            {"name": name, "dtype": type, "value": to_json(value)}
            for name, type, value in declaration.attributes
        ],
    }
