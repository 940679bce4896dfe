"""The symbolic graph of one compiled variant of an operator, as plain data."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from opweld import opset
from opweld.dsl.layout import Layout
from opweld.dsl.target import Target
from opweld.dtypes import DType, i64
from opweld.ir import Definition, Symbol, TensorType, Value, build_module, current_builder
from opweld.ir.sizes import RunTimeFloat
from opweld.opset.elementwise import conj
from opweld.runtime.image import Image

if TYPE_CHECKING:
    from opweld.compiler.driver import Compilation


class Twist(NamedTuple):
    """What PyTorch has put off doing to a tensor's elements."""

    negated: bool = False
    conjugated: bool = False

    def __call__(self, x: Value) -> Value:
        x = -x if self.negated else x
        return conj(x) if self.conjugated else x


@dataclass(frozen=True)
class Graph:
    """Its inputs are the operands, an int64 with the bits of each of `floats`, and the result."""

    operator: str
    dtypes: tuple[str, ...]
    shapes: tuple[tuple[int | str, ...], ...]
    twists: tuple[Twist, ...]  # of the operands and the result
    attributes: tuple[tuple[str, Any], ...]
    floats: tuple[str, ...]  # the attributes that are given at run time
    order: tuple[int, ...]
    dense: bool

    def compile(self, target: Target) -> Image:
        return self.compilation(target).image()

    def compilation(self, target: Target) -> Compilation:
        # Imported here so that loading a pack needs no compiler.
        from opweld.compiler.driver import Compilation
        from opweld.passes.layout import Calling, any_strides

        definition: Definition[...] = getattr(opset, self.operator)
        operands = zip(definition.operand_names, self.dtypes, self.shapes, strict=True)
        inputs = {
            name: TensorType(DType.named(dtype), tuple(map(_size, shape)))
            for name, dtype, shape in operands
        }
        inputs |= dict.fromkeys(self.floats, TensorType(i64, ()))
        body = self._body(definition)
        inputs["out"] = build_module(inputs, body).outputs[0].type
        module, layouts = build_module(inputs, body), {}
        for i, (_, shape) in enumerate(inputs.values()):
            order = self.order if len(self.order) == len(shape) else None
            is_dense = self.dense and i in (0, len(inputs) - 1)
            layouts[i] = Layout.dense(shape, order) if is_dense else any_strides(shape, order)
        calling = Calling(layouts, {0: len(inputs) - 1})
        return Compilation(module, target, 1, calling=calling)

    def _body(self, definition: Definition[...]) -> Callable[..., Value]:
        def body(*inputs: Value) -> Value:
            attributes = dict(self.attributes)
            for name, bits in zip(self.floats, inputs[len(self.shapes) :], strict=False):
                symbol = Symbol(name, signed=True)
                current_builder().create(opset.read_size, [bits], defines=[symbol])
                attributes[name] = RunTimeFloat(symbol)
            operands = (twist(x) for twist, x in zip(self.twists[:-1], inputs, strict=False))
            return self.twists[-1](definition(*operands, **attributes))

        return body

    def to_json(self) -> dict[str, Any]:
        attributes = {name: to_json(value) for name, value in self.attributes}
        return {name: to_json(value) for name, value in vars(self).items()} | {
            "attributes": attributes
        }

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> Graph:
        fields = {name: _from_json(value) for name, value in data.items()}
        fields["attributes"] = tuple(
            sorted((k, _from_json(v)) for k, v in data["attributes"].items())
        )
        fields["twists"] = tuple(Twist(*twist) for twist in data["twists"])
        return Graph(**fields)


def _size(size: int | str) -> int | Symbol:
    return size if isinstance(size, int) else Symbol(size)


def to_json(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(map(to_json, value))
    return "inf" if value == float("inf") else value


def _from_json(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_from_json, value))
    return float("inf") if value == "inf" else value
