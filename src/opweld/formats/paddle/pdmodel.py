"""Reading `.pdmodel`, the protobuf form of a program that Paddle had before version 3."""

import math
from collections.abc import Iterator
from typing import Any

from google.protobuf.message import DecodeError

from opweld.errors import Error, NotAModel, Unsupported
from opweld.formats.paddle.legacy import Slots, respelt
from opweld.formats.paddle.messages import decoded
from opweld.formats.paddle.program import (
    Block,
    Declared,
    Operator,
    Program,
    dtype_of,
    with_assignments,
)
from opweld.limits import DEEPEST_NESTING

_DENSE, _ARRAY = 7, 13  # kinds of variable
# The field that holds the value, for each kind of attribute and of scalar in turn.
_FIELDS = """int float text ints floats texts bool bools block long blocks longs doubles variable
    variables double scalar scalars""".split()  # noqa: SIM905
_SCALAR_FIELDS = {1: "bool", 2: "long", 3: "double"}
_UNSET = 1.77113e27  # what Paddle puts in a variable that a branch or a loop has yet to assign
# Before Paddle 2.5 had scalars, these gave the shape [1] instead.
_ONCE_VECTORS = {"slice", "sum", "mean", "max", "min", "prod", "all", "any", "argmax", "argmin"}


def parse(data: bytes, file: str) -> Program:
    try:
        blocks = decoded("Program", data).blocks
    except DecodeError:
        raise NotAModel(f"{file} is not a Paddle program, or is cut short") from None
    if not blocks:
        raise NotAModel(f"{file} is not a Paddle program: it holds no block")
    return _Parser(blocks, file).program()


def _text(data: bytes) -> str:
    return data.decode(errors="replace")


def _slots(slots: Any) -> dict[str, list[str]]:
    return {_text(slot.name): list(map(_text, slot.variables)) for slot in slots}


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return _text(value)
    if isinstance(value, int | float):
        return value
    if hasattr(value, "kind"):
        return getattr(value, _SCALAR_FIELDS[value.kind]) if value.kind in _SCALAR_FIELDS else None
    return list(map(_plain, value))


def _attributes(operator: Any) -> dict[str, Any]:
    attributes = {}
    for each in operator.attributes:
        if each.kind not in range(len(_FIELDS)):
            raise Unsupported(f"the attribute {_text(each.name)} is of an unknown kind")
        attributes[_text(each.name)] = _plain(getattr(each, _FIELDS[each.kind]))
    if spelt := attributes.pop("str_value", ""):  # it has all the digits, unlike "value"
        try:
            attributes["str_value"] = int(spelt) if str(spelt).isdecimal() else float(spelt)
        except (TypeError, ValueError):
            raise Error(f"{_text(operator.kind)}: {spelt!r} is not a number") from None
    return attributes


class _Parser:
    def __init__(self, blocks: Any, file: str) -> None:
        self._blocks, self._file, self._unread = blocks, file, set(range(1, len(blocks)))
        self._variables = {_text(v.name): v for block in reversed(blocks) for v in block.variables}
        self._ends: dict[str, list[tuple[int, str]]] = {"feed": [], "fetch": []}

    def program(self) -> Program:
        operators = self._operators(0, 0)
        fed, fetched = ([name for _, name in sorted(each)] for each in self._ends.values())
        stored = [n for n, v in self._variables.items() if v.persistable and v.type.kind == _DENSE]
        inputs, parameters = ({n: self._declared(n) for n in names} for names in (fed, stored))
        body, dtypes = Block(operators, (), fetched), [self._declared(n).dtype for n in fetched]
        return Program(inputs, parameters, body, fetched, dtypes, sizes_are_hints=True)

    def _declared(self, name: str) -> Declared:
        if name not in self._variables:
            raise Error(f'{self._file} is damaged: it does not declare "{name}"')
        tensor = self._variables[name].type.dense.tensor
        return Declared(dtype_of(tensor.dtype), tuple(tensor.shape))

    def _operators(self, index: int, depth: int) -> list[Operator]:
        block = self._blocks[index]
        arrays = [_text(v.name) for v in block.variables if v.type.kind == _ARRAY]
        operators = [Operator("create_array", (), [name]) for name in arrays]
        for each in block.operators:
            kind, inputs, outputs = _text(each.kind), _slots(each.inputs), _slots(each.outputs)
            operators += self._operator(kind, inputs, outputs, _attributes(each), depth)
        return operators

    def _operator(
        self, kind: str, inputs: Slots, outputs: Slots, attributes: dict[str, Any], depth: int
    ) -> Iterator[Operator]:
        match kind, inputs, outputs, attributes:
            case ("feed", _, {"Out": [name]}, {"col": int(place)}) | (
                "fetch",
                {"X": [name]},
                _,
                {"col": int(place)},
            ):
                self._ends[kind].append((place, name))
            case "while", {"Condition": [condition]}, _, {"sub_block": int(index)}:
                body, changed = self._inner(index, depth)
                loop = Operator("while", [condition], (), blocks=[Block(body, (), [condition])])
                yield with_assignments(loop, changed)
            case "conditional_block", {"Cond": [condition]}, _, {
                "sub_block": int(index),
                "is_scalar_condition": True,
            }:
                body, changed = self._inner(index, depth)
                branch = Operator("if", [condition], (), blocks=[Block(body), Block(())])
                yield with_assignments(branch, changed)
            case "select_input", {"Mask": [mask], "X": [false, true]}, {"Out": [name]}, _:
                yield Operator(
                    "if", [mask], [name], {}, [Block((), (), [x]) for x in (true, false)]
                )
            case _:
                yield from self._plain_operator(respelt(kind, inputs, outputs, attributes))

    def _plain_operator(self, operator: Operator) -> Iterator[Operator]:
        yield Operator("unset", (), operator.results) if self._is_unset(operator) else operator
        for name in operator.assigned if operator.kind in _ONCE_VECTORS else ():
            if self._declared_shape(name) == [1]:
                yield Operator("flatten", [name], [name], {"start_axis": 0, "stop_axis": -1})

    def _is_unset(self, operator: Operator) -> bool:
        """It gives a marker, or a scalar zero to a variable that a loop will give a rank."""
        match operator:
            case Operator("full_with_tensor", [0, []], [str(name)]):
                return len(self._declared_shape(name)) > 0
            case Operator("full_with_tensor", [float(number), _]) | Operator(
                "assign_value", attributes={"values": [float(number)]}
            ):
                return math.isclose(number, _UNSET, rel_tol=1e-6)
        return False

    def _declared_shape(self, name: str) -> list[int]:
        variable = self._variables.get(name)
        return list(variable.type.dense.tensor.shape) if variable else []

    def _inner(self, index: int, depth: int) -> tuple[list[Operator], list[str]]:
        """A block's operators, and the variables of other blocks that they assign to."""
        if index not in self._unread:
            raise Error(f"{self._file} is damaged: block {index} is missing, or is used twice")
        if depth >= DEEPEST_NESTING:
            raise Unsupported(f"{self._file} nests its blocks over {DEEPEST_NESTING} deep")
        self._unread.remove(index)
        operators = self._operators(index, depth + 1)
        own = {_text(variable.name) for variable in self._blocks[index].variables}
        return operators, sorted({name for op in operators for name in op.assigned} - own)
