"""PyTorch's symbolic integers as sizes."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from opweld.errors import Unsupported
from opweld.formats.aten.table import need
from opweld.ir import Shape, Size, Symbol
from opweld.ir.sizes import at_most, ceil_div, floor_div, greatest, least, product, symbols_in


def expression(x: Any) -> Any:
    """A Python integer, or SymPy's expression."""
    found = x.node.expr if isinstance(x, torch.SymInt) else x
    return int(found) if isinstance(found, int) or found.is_Integer else found


def linear_form(expr: Any) -> tuple[int, Any, int] | None:
    """The scale, symbol and offset of an expression such as 2*n + 1."""
    offset, term = expr.as_coeff_Add()
    scale, root = term.as_coeff_Mul()
    is_linear = root.is_Symbol and scale.is_Integer and scale > 0
    return (int(scale), root, int(offset)) if is_linear else None


def _dividing(function: Callable[[Size, Size], Size]) -> Callable[[Size, Size], Size]:
    def checked(a: Size, b: Size) -> Size:
        need(at_most(0, b), "a size is divided by one that may be negative")
        return function(a, b)

    return checked


def _modulo(a: Size, b: Size) -> Size:
    return a - a // b * b


def _power(base: Size, exponent: Size) -> Size:
    need(isinstance(exponent, int) and 0 <= exponent < 9, f"a size has the exponent {exponent}")
    assert isinstance(exponent, int)
    return product([base] * exponent)


_FUNCTIONS: dict[str, Callable[..., Size]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: product(factors),
    "Max": greatest,
    "Min": least,
    "Identity": lambda *sizes: sizes[0],
    "Pow": _power,
    "PowByNatural": _power,
    "CeilDiv": _dividing(ceil_div),
    "FloorDiv": _dividing(floor_div),
    "CleanDiv": _dividing(floor_div),
    "Mod": _dividing(_modulo),
    "PythonMod": _dividing(_modulo),
}


class Sizes:
    """`fetch` is asked to give a value to each expression that is not known and has no formula."""

    def __init__(self, fetch: Callable[[Any], None]) -> None:
        self.known: dict[Any, Size] = {}
        self._fetch, self._numbers = fetch, itertools.count()

    def shape(self, sizes: Iterable[Any]) -> Shape:
        return tuple(self.size(expression(size)) for size in sizes)

    def size(self, expr: Any) -> Size:
        if isinstance(expr, int) or expr.is_Integer:
            return int(expr)
        if expr not in self.known:
            if function := _FUNCTIONS.get(type(expr).__name__):
                return function(*map(self.size, expr.args))
            self._fetch(expr)
        if expr not in self.known:
            raise Unsupported(f"the size {expr} cannot be worked out")
        return self.known[expr]

    def declare(self, sizes: Iterable[Any]) -> tuple[Shape, list[Symbol]]:
        """The shape of an input, and the new symbols that it gives values to."""
        shape, new = [], []
        for size in sizes:
            expr = expression(size)
            if not self.is_known(expr) or any(s.signed for s in symbols_in(self.size(expr))):
                self.known[expr] = symbol = self.new_symbol(size)
                new.append(symbol)
            shape.append(self.size(expr))
        return tuple(shape), new

    def new_symbol(self, size: torch.SymInt) -> Symbol:
        return Symbol(f"s{next(self._numbers)}", hint=int(size.node.hint or 64))

    def is_known(self, expr: Any) -> bool:
        if isinstance(expr, int) or expr.is_Integer or expr in self.known:
            return True
        return type(expr).__name__ in _FUNCTIONS and all(map(self.is_known, expr.args))

    def learn(self, sizes: Iterable[Any], shape: Shape) -> None:
        """From a result whose sizes depend on data."""
        for size, found in zip(sizes, shape, strict=False):
            if (
                not isinstance(expr := expression(size), int)
                and expr.is_Symbol
                and size.node.hint is None
            ):
                self.known.setdefault(expr, found)
