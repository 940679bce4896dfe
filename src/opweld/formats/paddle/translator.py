"""Building a Paddle block's operations, with the value that each variable has at each point."""

from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from opweld.errors import Error, Unsupported
from opweld.formats.common.locations import at_node
from opweld.formats.paddle import control
from opweld.formats.paddle.program import Block, Operator
from opweld.formats.paddle.table import TRANSLATIONS, Blank, Item
from opweld.ir import Location, Value, check

Scope: TypeAlias = ChainMap[str, Item]
CONTROL = ("if", "while")


@dataclass(frozen=True)
class Translator:
    file: str

    def block(self, block: Block, outer: Scope, *arguments: Item) -> list[Item]:
        wanted = len(block.arguments)
        check(len(arguments) == wanted, f"a block takes {wanted} values, not {len(arguments)}")
        scope = outer.new_child(dict(zip(block.arguments, arguments, strict=True)))
        for operator in block.operators:
            name = next(iter(operator.assigned), operator.kind)
            with at_node(operator.kind, Location((name,), self.file), name):
                results = self._results(operator, scope)
                # A result that only training reads, such as dropout's mask, stays unset.
                for names, result in zip(operator.results, results, strict=False):
                    _assign(scope, names, result)
        return [scope.get(name, Blank.UNSET) for name in block.results]

    def _results(self, operator: Operator, scope: Scope) -> Sequence[Item]:
        operands = [_looked_up(scope, operand) for operand in operator.operands]
        bodies = [partial(self.block, block, scope) for block in operator.blocks]
        match operator.kind, operands, bodies:
            case "if", [condition], [if_true, if_false]:
                return control.branch(condition, len(operator.results), if_true, if_false)
            case "while", [condition, *initial], [body] if None not in initial:
                return control.loop(condition, initial, body)
            case "if" | "while", _, _:
                raise Error(f"cannot have {len(operands)} operands and {len(bodies)} blocks")
        results = TRANSLATIONS[operator.kind].call(operands, operator.attributes)
        return results if isinstance(results, tuple) else (results,)


def _looked_up(scope: Scope, operand: Any) -> Any:
    if isinstance(operand, list):
        return [_looked_up(scope, each) for each in operand]
    return scope.get(operand, Blank.UNSET) if isinstance(operand, str) else operand


def _assign(scope: Scope, names: str | list[str] | None, item: Item) -> None:
    if isinstance(names, str):
        scope[names] = item
        if isinstance(item, Value):
            item.name = item.name or names
    elif names:
        if not isinstance(item, list) or len(item) != len(names):
            raise Unsupported(f"does not give the {len(names)} results that are asked for")
        for name, each in zip(names, item, strict=True):
            _assign(scope, name, each)
