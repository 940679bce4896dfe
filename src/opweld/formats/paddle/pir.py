"""Reading `.json`, the file form of Paddle 3's IR."""

import json
import reprlib
from typing import Any

from opweld.dtypes import DType
from opweld.errors import Error, NotAModel, Unsupported
from opweld.formats.paddle.program import (
    Block,
    Declared,
    Operator,
    Program,
    dtype_of,
    with_assignments,
)
from opweld.limits import DEEPEST_NESTING

# Among the operators that opweld reads, these differ only in the widths of some attributes.
_VERSIONS = range(1, 5)
# An operator that ends in "_" overwrites its first operand, but for these.
_OVERWRITTEN = {"assign_out_": 1, "batch_norm_": None, "rnn_": None}
_ON_LISTS = {"0.split": "separate", "0.slice": "select"}  # whose names tensor operators have too
_NOT_FINITE = ("NaN", "INF", "-INF")


def parse(data: bytes, file: str) -> Program:
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise NotAModel(f"{file} is not valid JSON, or is cut short: {error}") from None
    match document:
        case {"base_code": {"magic": "pir", "version": version}} if version not in _VERSIONS:
            raise Unsupported(
                f"{file} has format version {reprlib.repr(version)}; "
                f"opweld reads versions {_VERSIONS[0]} to {_VERSIONS[-1]}"
            )
        case {"base_code": {"magic": "pir", "version": _}, "program": {"regions": [region]}}:
            return _Parser(file).program(region)
    raise NotAModel(f"{file} is JSON, but not a Paddle program")


class _Parser:
    def __init__(self, file: str) -> None:
        self._file = file
        self._variables: dict[int, str] = {}  # by the number of the value
        self._inputs: dict[str, Declared] = {}
        self._parameters: dict[str, Declared] = {}
        self._fetched: list[tuple[int, str, str, DType | None]] = []

    def program(self, region: Any) -> Program:
        operators = self._block(region, 0).operators
        fetched = sorted(self._fetched, key=lambda each: each[:3])
        body = Block(operators, (), [variable for _, _, variable, _ in fetched])
        names, dtypes = [each[1] for each in fetched], [each[3] for each in fetched]
        return Program(self._inputs, self._parameters, body, names, dtypes)

    def _malformed(self, what: str, found: Any) -> Error:
        return Error(f"{self._file} is damaged: expected {what}, found {reprlib.repr(found)}")

    def _block(self, region: Any, depth: int) -> Block:
        if depth > DEEPEST_NESTING:
            raise Unsupported(f"{self._file} nests its blocks over {DEEPEST_NESTING} deep")
        match region:
            case {"blocks": []}:
                return Block(())
            case {"blocks": [{"args": list(arguments), "ops": list(entries)}]}:
                names = [self._define(each, "argument", key="#") for each in arguments]
                operators = [op for each in entries if (op := self._entry(each, depth))]
                if operators and operators[-1].kind == "yield":
                    return Block(operators[:-1], names, operators[-1].operands)
                return Block(operators, names)
        raise self._malformed("a region of one block", region)

    def _entry(self, entry: Any, depth: int) -> Operator | None:
        match entry:
            case {"#": "p", "OA": [0, *_], "O": result}:  # not persistable, so not in the weights
                return Operator("unset", (), [self._define(result, "unset")])
            case {"#": "p", "A": [_, _, _, str(name), *_], "O": result}:
                self._parameters[name] = self._source(result, name)
                return None
            case {"#": str(name), "I": list(operands), "O": list(results), "A": list(attributes)}:
                kind = _ON_LISTS.get(name) or name.partition(".")[2] or name
                used = list(map(self._use, operands))
                given = dict(map(self._attribute, attributes))
                match kind, used, results, given:
                    case "data" | "feed", [], [result], {"name": str(name)}:
                        self._inputs[name] = self._source(result, name)
                    case "fetch", [str(variable)], _, {"name": str(name), "col": int(place)}:
                        dtype = self._declared(results[0]).dtype if results else None
                        self._fetched.append((place, name, variable, dtype))
                    case "data" | "feed" | "fetch", _, _, _:
                        raise self._malformed(f"a {kind} operation", entry)
                    case "if" | "while", _, _, _:
                        return self._control(kind, used, results, entry.get("regions"), depth)
                    case _:
                        return self._operator(kind, used, results, given)
                return None
        raise self._malformed("an operation", entry)

    def _operator(
        self, kind: str, operands: list[str | None], results: list[Any], attributes: dict[str, Any]
    ) -> Operator:
        # What a loop has yet to assign starts as a scalar, which claims the type that it will have.
        is_scalar = kind == "full" and attributes.get("shape") == [] and results
        if is_scalar and self._declared(results[0]).shape:
            kind, attributes = "unset", {}
        place = _OVERWRITTEN.get(kind, 0) if kind.endswith("_") else None
        overwritten = operands[place : place + 1] if place is not None else []
        kind = kind.removesuffix("_")
        names = [
            self._define(result, kind, name=(overwritten[i:] or [None])[0])
            for i, result in enumerate(results)
        ]
        return Operator(kind, operands, names, attributes)

    def _control(
        self, kind: str, operands: list[str | None], results: list[Any], regions: Any, depth: int
    ) -> Operator:
        if not isinstance(regions, list):
            raise self._malformed(f"the regions of {kind}", regions)
        known = set(self._variables.values())
        blocks = [self._block(region, depth + 1) for region in regions]
        changed = (name for block in blocks for op in block.operators for name in op.assigned)
        names = [self._define(result, kind) for result in results]
        control = Operator(kind, operands, names, blocks=blocks)
        return with_assignments(control, sorted(known.intersection(changed)))

    def _source(self, result: Any, name: str) -> Declared:
        self._define(result, "", name=name)
        return self._declared(result)

    def _define(self, value: Any, kind: str, *, name: str | None = None, key: str = "%") -> str:
        number = value.get(key) if isinstance(value, dict) else None
        if not isinstance(number, int) or (number and number in self._variables):
            raise self._malformed("a new value", value)
        return self._variables.setdefault(number, name or f"{kind}:{abs(number)}")

    def _use(self, operand: Any) -> str | None:
        match operand:
            case {"%": 0}:
                return None
            case {"%": int(number)} if number in self._variables:
                return self._variables[number]
        raise self._malformed("a value that has been defined", operand)

    def _declared(self, value: Any) -> Declared:
        match value:
            case {"TT": {"#": "0.t_dtensor", "D": [{"#": str(element)}, list(shape), *_]}} if all(
                type(size) is int and abs(size) < 1 << 62 for size in shape
            ):
                return Declared(dtype_of(element.removeprefix("0.t_")), tuple(shape))
        raise self._malformed("a dense tensor", value)

    def _attribute(self, attribute: Any) -> tuple[str, Any]:
        match attribute:
            case {"N": str(name), "AT": {"#": "0.a_array", "D": list(items)}}:
                return name, list(map(self._data, items))
            case {"N": str(name), "AT": value}:
                return name, self._data(value)
        raise self._malformed("an attribute", attribute)

    def _data(self, value: Any) -> Any:
        match value:
            case {"VD": str(word)} if word in _NOT_FINITE:
                return float(word)
            case {"#": "1.a_scalar", "D": [str(), number]} | {"D": number}:
                return number
            case {"#": str()}:
                return None
        raise self._malformed("an attribute's value", value)
