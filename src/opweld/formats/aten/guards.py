"""Guards: Python expressions that say which sizes a trace holds for. They are parsed, never run."""

import ast
import math
import operator
from collections.abc import Mapping
from typing import Any

import torch

from opweld.errors import Error, Unsupported
from opweld.formats.aten.scalars import FUNCTIONS, apply, truth
from opweld.formats.aten.table import Scalar, need
from opweld.ir import Size
from opweld.ir.sizes import greatest, least

_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Not: torch.sym_not,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_CALLS: dict[str, Any] = {
    **{f"math.{f.__name__}": f for f in FUNCTIONS if f.__module__ == "math"},
    "abs": operator.abs,
    "min": torch.sym_min,
    "max": torch.sym_max,
    "round": round,
    "torch.sym_float": torch.sym_float,
    "torch._sym_sqrt": torch.sym_sqrt,
    "cast_symbool_to_symint_guardless": operator.pos,
}
_CONSTANTS = {"math.inf": math.inf, "inf": math.inf, "math.nan": math.nan}


def holds(guard: str, sources: Mapping[str, Scalar]) -> Size:
    """1 or 0. `sources` has the numbers that it may name, by texts such as "L['x'].size()[0]"."""
    try:
        return truth(_value(ast.parse(guard, mode="eval").body, {**_CONSTANTS, **sources}))
    except (Error, SyntaxError, ValueError, OverflowError, RecursionError, MemoryError) as error:
        reason = str(error).partition("\n")[0]
        raise Unsupported(f"opweld cannot check the guard {guard[:200]!r}: {reason}") from None


def _value(tree: ast.expr, sources: Mapping[str, Scalar]) -> Scalar:
    def applied(function: Any, *operands: ast.expr) -> Scalar:
        need(function, f"it has {ast.unparse(tree)}")
        return apply(function, *(_value(each, sources) for each in operands))

    match tree:
        case ast.Constant(int() | float() as number):
            return number
        case ast.UnaryOp(op, x):
            return applied(_OPERATORS.get(type(op)), x)
        case ast.BinOp(a, op, b) | ast.Compare(a, [op], [b]):
            return applied(_OPERATORS.get(type(op)), a, b)
        case ast.BoolOp(op, operands):
            truths = (truth(_value(each, sources)) for each in operands)
            return least(*truths) if isinstance(op, ast.And) else greatest(*truths)
        case ast.IfExp(test, a, b):
            return applied(torch.sym_ite, test, a, b)
        case ast.Call(function, operands, []) if operands:
            return applied(_CALLS.get(ast.unparse(function)), *operands)
    need((name := ast.unparse(tree)) in sources, f"it reads {name}, which is no size of an input")
    return sources[name]
