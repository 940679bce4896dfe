"""A function of the C interface: one description gives both its declaration and its code."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from opweld.dsl.routine import BYTES, WORDS, Routine
from opweld.dsl.routine import Parameter as Native
from opweld.dtypes import DType, f64, i8, i32, i64

STATUS, TEXT, NOTHING = "OpweldStatus", "const char *", "void"
INPUT, OUTPUT = "const DLTensor *", "DLTensor *"
EXECUTOR, STREAM = "OpweldExecutor *", "OpweldStream *"
_NUMBERS = {"int8_t": i8, "int32_t": i32, "int64_t": i64, "uint64_t": i64, "double": f64}
_RESULTS: dict[str, DType | None] = {STATUS: i32, TEXT: i64, NOTHING: None}


class Parameter(NamedTuple):
    type: str
    name: str
    note: str = ""

    @property
    def native(self) -> Native:
        return _NUMBERS.get(self.type) or (BYTES if self.type == TEXT else WORDS)

    def __str__(self) -> str:
        return _declared(self.type, self.name)


@dataclass(frozen=True)
class Function:
    """Its C name is the export's name plus `suffix`. In `summary`, `{0}` is the export's name."""

    suffix: str
    summary: str
    parameters: Sequence[Parameter]
    body: Callable[..., Any]
    result: str = STATUS

    def routine(self, export: str) -> Routine:
        parameters = [each.native for each in self.parameters]
        return Routine(export + self.suffix, parameters, _RESULTS[self.result], self.body)

    def declaration(self, export: str) -> str:
        head = _declared(self.result, export + self.suffix)
        line = f"{head}({', '.join(map(str, self.parameters)) or 'void'});"
        if len(line) <= 100 and not any(each.note for each in self.parameters):
            return line
        ends = [*"," * (len(self.parameters) - 1), ");"]
        lines = (
            f"    {each}{end}" + f"  /* {each.note} */" * bool(each.note)
            for each, end in zip(self.parameters, ends, strict=True)
        )
        return "\n".join([f"{head}(", *lines])


def _declared(type: str, name: str) -> str:
    return type + name if type.endswith("*") else f"{type} {name}"
