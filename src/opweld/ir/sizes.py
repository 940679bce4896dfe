"""Symbolic sizes: integer polynomials over symbols, floor division, min, max and broadcast.

Every constructor returns a canonical form, so `==` means "provably equal", and a size that does
not vary is a plain `int`.
"""

from __future__ import annotations

import itertools
import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache, reduce
from typing import Any, TypeAlias

from opweld.dtypes import REAL
from opweld.errors import Error
from opweld.limits import LONGEST_SIZE, MOST_TERMS

_Monomial: TypeAlias = "tuple[Symbolic, ...]"
_Bounds: TypeAlias = tuple[float, float]

# Words that mean something else in the text form, so that a symbol of that name is quoted.
RESERVED = {"True", "False", "inf", "nan", *map(str, REAL)}

_serials = itertools.count(1)
_HUGE = 1 << 256  # no size comes near it, and its square is still a float


def _check_tractable(holds: bool) -> None:
    """Sizes that are built on sizes can grow exponentially."""
    if not holds:
        raise Error("a size is too complicated an expression")


class Symbolic:
    """A size that is known only at run time. Its canonical text is its identity."""

    text: str
    bounds: _Bounds
    symbols: tuple[Symbol, ...]

    def __repr__(self) -> str:
        return self.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Symbolic) and self.text == other.text

    def __add__(self, other: Size) -> Size:
        if not isinstance(other, (int, Symbolic)):
            return NotImplemented
        return _add(self, other, hints_in((self, other)))

    def __mul__(self, other: Size) -> Size:
        if not isinstance(other, (int, Symbolic)):
            return NotImplemented
        return _multiply(self, other, hints_in((self, other)))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return floor_div(self, other) if isinstance(other, (int, Symbolic)) else NotImplemented

    def __rfloordiv__(self, other: Size) -> Size:
        return floor_div(other, self)


Size: TypeAlias = int | Symbolic
Shape: TypeAlias = tuple[Size, ...]


class Symbol(Symbolic):
    """One run-time integer. `hint` is a typical value, for heuristics only."""

    def __init__(self, name: str, *, signed: bool = False, hint: int = 64, serial: int = 0) -> None:
        self.name, self.signed, self.hint, self.serial = name, signed, hint, serial
        plain = name.isascii() and name.isidentifier() and name not in RESERVED
        self.text = name if plain else f"${json.dumps(name)}"
        if serial or signed:
            self.text += f"{'!' if signed else '?'}{serial}"
        self.bounds = (-math.inf if signed else 0, math.inf)
        self.symbols = (self,)

    @staticmethod
    def fresh(name: str = "n", *, signed: bool = False, hint: int = 64) -> Symbol:
        """A symbol that equals no other."""
        return Symbol(name, signed=signed, hint=hint, serial=next(_serials))


class RunTimeFloat(Symbolic):
    """Stands for a float attribute whose value is the float64 with the bits of a symbol."""

    def __init__(self, bits: Symbol) -> None:
        self.text, self.symbols, self.bounds = f"float({bits})", (bits,), bits.bounds


class Call(Symbolic):
    """One of `FUNCTIONS`, applied to sizes that it could not simplify."""

    def __init__(self, function: str, arguments: Iterable[Size], bounds: _Bounds) -> None:
        self.function, self.arguments, self.bounds = function, tuple(arguments), bounds
        self.text = f"{function}({', '.join(map(str, self.arguments))})"
        _check_tractable(len(self.text) <= LONGEST_SIZE)
        self.symbols = symbols_in(self.arguments)


class Polynomial(Symbolic):
    """A sum of products of symbols and calls."""

    def __init__(self, parts: list[tuple[_Monomial, int]]) -> None:
        _check_tractable(all(abs(c) < _HUGE for _, c in parts))
        self.parts = parts
        self.symbols = symbols_in([monomial for monomial, _ in parts])
        ranges = [reduce(_times, map(bounds, m), bounds(c)) for m, c in parts]
        self.bounds = (sum(low for low, _ in ranges), sum(high for _, high in ranges))
        pieces = (
            ("-" if c < 0 else "+") + "*".join(map(str, m if m and abs(c) == 1 else (abs(c), *m)))
            for m, c in parts
        )
        self.text = "".join(pieces).removeprefix("+")
        _check_tractable(len(self.text) <= LONGEST_SIZE)


def terms(size: Size) -> list[tuple[_Monomial, int]]:
    """The size as (factors, coefficient) pairs."""
    if isinstance(size, Polynomial):
        return size.parts
    return [((size,), 1)] if isinstance(size, Symbolic) else [((), size)]


def products(size: Size) -> list[Shape]:
    """The size as a sum of products, for code that computes it."""
    return [
        factors if factors and scale == 1 else (*factors, scale) for factors, scale in terms(size)
    ]


def _polynomial(parts: Iterable[tuple[_Monomial, int]]) -> Size:
    totals: Counter[_Monomial] = Counter()
    for monomial, coefficient in parts:
        totals[tuple(sorted(monomial, key=str))] += coefficient
    kept = sorted(((m, c) for m, c in totals.items() if c), key=lambda t: (-len(t[0]), str(t[0])))
    match kept:
        case []:
            return 0
        case [((), constant)]:
            return constant
        case [((atom,), 1)]:
            return atom
    return Polynomial(kept)


@lru_cache(1 << 14)
def _add(a: Size, b: Size, _cache_key: tuple[int, ...]) -> Size:
    return _polynomial([*terms(a), *terms(b)])


@lru_cache(1 << 14)
def _multiply(a: Size, b: Size, _cache_key: tuple[int, ...]) -> Size:
    _check_tractable(len(terms(a)) * len(terms(b)) <= MOST_TERMS)
    return _polynomial((m + n, c * d) for m, c in terms(a) for n, d in terms(b))


def bounds(size: Size) -> _Bounds:
    """The least and greatest value that the size can take."""
    return size.bounds if isinstance(size, Symbolic) else (size, size)


def _times(a: _Bounds, b: _Bounds) -> _Bounds:
    corners = [x * y if x and y else 0 for x in a for y in b]
    low, high = min(*corners, _HUGE), max(*corners, -_HUGE)
    return (low if low >= -_HUGE else -math.inf), (high if high <= _HUGE else math.inf)


@lru_cache(1 << 14)
def at_most(a: Size, b: Size) -> bool:
    """Whether `a <= b` is provable."""
    if bounds(b - a)[0] >= 0:
        return True
    if isinstance(a, Call) and a.function == "min" and any(at_most(x, b) for x in a.arguments):
        return True
    return isinstance(b, Call) and b.function == "max" and any(at_most(a, x) for x in b.arguments)


def floor_div(a: Size, b: Size) -> Size:
    """`a // b` for a positive `b`. Any other divisor gives some value, and never traps."""
    if isinstance(b, int):
        return _divide_by_constant(a, max(b, 1))
    if a == b:
        return 1
    if len(terms(b)) == 1:
        ((factors, scale),) = terms(b)
        needed = Counter(factors)
        if scale > 0 and all(needed <= Counter(m) for m, _ in terms(a)):
            rest = ((tuple((Counter(m) - needed).elements()), c) for m, c in terms(a))
            return _divide_by_constant(_polynomial(rest), scale)
    low, high = bounds(a)
    return Call("div", (a, b), (min(low, 0), max(high, 0)))


def _divide_by_constant(a: Size, b: int) -> Size:
    whole = _polynomial((m, c // b) for m, c in terms(a) if not m or c % b == 0)
    rest = a - whole * b
    if isinstance(rest, int):
        return whole
    low, high = (edge if math.isinf(edge) else edge // b for edge in rest.bounds)
    return whole + (int(low) if low == high else Call("div", (rest, b), (low, high)))


def ceil_div(a: Size, b: Size) -> Size:
    return floor_div(a + b - 1, b)


def round_up(a: Size, multiple: int) -> Size:
    return ceil_div(a, multiple) * multiple


def _operands(function: str, sizes: Iterable[Size]) -> list[Size]:
    """The distinct operands of an associative function, with nested calls flattened."""
    nested = (s.arguments if isinstance(s, Call) and s.function == function else [s] for s in sizes)
    return sorted(set(itertools.chain(*nested)), key=str)


def _extreme(function: str, sizes: Iterable[Size], beats: Callable[[Size, Size], bool]) -> Size:
    kept: list[Size] = []
    for size in _operands(function, sizes):
        if not any(beats(other, size) for other in kept):
            kept = [*(other for other in kept if not beats(size, other)), size]
    if len(kept) == 1:
        return kept[0]
    pick = min if function == "min" else max
    lows, highs = zip(*map(bounds, kept), strict=True)
    return Call(function, kept, (pick(lows), pick(highs)))


def least(*sizes: Size) -> Size:
    return _extreme("min", sizes, at_most)


def greatest(*sizes: Size) -> Size:
    return _extreme("max", sizes, lambda a, b: at_most(b, a))


def clamp(size: Size, low: Size, high: Size) -> Size:
    return least(greatest(size, low), high)


def broadcast(*sizes: Size) -> Size:
    """The size that these broadcast to, given that they can: any one of them that is not 1."""
    kept = [size for size in _operands("broadcast", sizes) if size != 1]
    for size in kept:
        if bounds(size)[0] > 1 or size == 0:
            return size
    # min(n, 512) is 1 only when n is, so beside n it adds nothing.
    kept = [size for size in kept if not any(_is_capped(size, other) for other in kept)]
    if len(kept) < 2:
        return kept[0] if kept else 1
    return Call("broadcast", kept, (0, max(bounds(size)[1] for size in kept)))


def _is_capped(size: Size, original: Size) -> bool:
    return (
        isinstance(size, Call)
        and size.function == "min"
        and original in size.arguments
        and all(cap == original or bounds(cap)[0] > 1 for cap in size.arguments)
    )


FUNCTIONS: dict[str, Callable[..., Size]] = {
    "div": floor_div,
    "min": least,
    "max": greatest,
    "broadcast": broadcast,
}


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes)


def symbols_in(tree: object) -> tuple[Symbol, ...]:
    """The symbols of a size, or of nested sequences of sizes, in order of appearance."""
    if isinstance(tree, Symbolic):
        return tree.symbols
    found: tuple[Symbol, ...] = ()
    if isinstance(tree, (tuple, list)):
        for item in tree:
            if type(item) is not int and (more := symbols_in(item)):
                found = tuple(dict.fromkeys(found + more)) if found and found != more else more
    return found


def hints_in(tree: object) -> tuple[int, ...]:
    """For the key of a cache of sizes, since equal symbols of two models may differ in these."""
    return tuple([symbol.hint for symbol in symbols_in(tree)])


def substitute(tree: Any, values: Mapping[Symbol, Size]) -> Any:
    """A size, or nested tuples of sizes, with symbols replaced. Anything else is kept."""
    if isinstance(tree, tuple):
        return tuple(substitute(item, values) for item in tree)
    if isinstance(tree, Symbol):
        return values.get(tree, tree)
    if isinstance(tree, Call):
        return FUNCTIONS[tree.function](*substitute(tree.arguments, values))
    if isinstance(tree, Polynomial):
        return sum(product(substitute(m, values)) * c for m, c in tree.parts)
    return tree


_hints: ContextVar[Mapping[Symbol, int]] = ContextVar("hints")


@contextmanager
def hinted(values: Mapping[Symbol, int]) -> Iterator[None]:
    """Within the block, these values take the place of the symbols' own hints."""
    token = _hints.set(values)
    try:
        yield
    finally:
        _hints.reset(token)


def estimate(size: Size, scale: int = 1) -> int:
    """A typical value of the size, for choosing the fastest of several right ways."""
    if isinstance(size, int):
        return size
    given = _hints.get({})
    return int(
        substitute(size, {each: given.get(each, each.hint) * scale for each in size.symbols})
    )


def clear_caches() -> None:
    """Most of their entries are about the symbols of one module."""
    for function in (_add, _multiply, at_most):
        function.cache_clear()
