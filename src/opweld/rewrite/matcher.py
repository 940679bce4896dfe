"""Finding a pattern at an operation, by backtracking along the data flow."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from opweld.ir import Definition, Operation, Trait, Value
from opweld.opset import constant, known_scalar
from opweld.rewrite.pattern import Capture, Pattern


@dataclass(frozen=True)
class Match:
    """What a pattern's values and captures stand for, and the operations that it covers."""

    values: dict[Value, Value] = field(default_factory=dict)
    captures: dict[str, Any] = field(default_factory=dict)
    operations: tuple[Operation, ...] = ()

    @property
    def bindings(self) -> dict[str, Any]:
        """The pattern function's parameters."""
        inputs = {key.name: value for key, value in self.values.items() if key.producer is None}
        return inputs | self.captures

    @property
    def is_closed(self) -> bool:
        """Whether only the root's result is used outside the match."""
        inside = set(self.operations)
        return all(user in inside for op in self.operations[1:] for user in op.result.users)


def matches_at(pattern: Pattern, op: Operation) -> Iterator[Match]:
    """Each way that the pattern matches with `op` as its root."""
    return _operation(pattern.root, op, Match())


def _value(wanted: Value, value: Value, match: Match) -> Iterator[Match]:
    if wanted in match.values:
        if match.values[wanted] is value:
            yield match
        return
    match = replace(match, values=match.values | {wanted: value})
    if wanted.producer is None:
        yield match
    elif wanted.producer.definition is constant:
        if _is_number(value, wanted.producer.attributes["value"]):
            yield match
    elif value.producer is not None:
        yield from _operation(wanted.producer, value.producer, match)


def _is_number(value: Value, number: float) -> bool:
    """Exact for numbers that the dtype can hold. Others, such as √2, may be off by rounding."""
    actual = known_scalar(value)
    if actual is None or not value.dtype.is_float:
        return actual == number
    if float(np.array(number, value.dtype.numpy)) == number:
        return actual == number
    step = np.nextafter(*np.array([1, 2], value.dtype.numpy)) - 1
    return math.isclose(actual, number, rel_tol=2 * float(step))


def _operation(wanted: Operation, op: Operation, match: Match) -> Iterator[Match]:
    definition = wanted.definition
    if op.definition is not definition:
        return
    captures = dict(match.captures)
    for name, expected in wanted.attributes.items():
        if isinstance(expected, Capture):
            expected = captures.setdefault(expected.name, op.attributes[name])
        if expected != op.attributes[name]:
            return
    terms = _pattern_terms(wanted)
    for operands, covered in _bracketings(op.operands, len(terms), definition):
        found = Match(match.values, captures, (*match.operations, op, *covered))
        commutes = definition.has(Trait.COMMUTATIVE)
        for order in itertools.permutations(operands) if commutes else [operands]:
            yield from _all(terms, order, found)


def _pattern_terms(op: Operation) -> list[Value]:
    """A pattern operation's operands, with nested sums or products flattened."""
    terms = []
    for operand in op.operands:
        inner = operand.producer
        nested = inner and inner.definition is op.definition and len(operand.uses) == 1
        if inner and nested and op.definition.has(Trait.ASSOCIATIVE):
            terms += _pattern_terms(inner)
        else:
            terms.append(operand)
    return terms


def _bracketings(
    values: Sequence[Value], count: int, definition: Definition[...], start: int = 0
) -> Iterator[tuple[Sequence[Value], tuple[Operation, ...]]]:
    """Each way to read `values` as `count` terms by opening nested operations, and those opened."""
    if len(values) == count:
        yield values, ()
    elif len(values) < count and definition.has(Trait.ASSOCIATIVE):
        for i in range(start, len(values)):
            inner = values[i].producer
            if inner and inner.definition is definition:
                opened = [*values[:i], *inner.operands, *values[i + 1 :]]
                for terms, covered in _bracketings(opened, count, definition, i):
                    yield terms, (inner, *covered)


def _all(wanted: Sequence[Value], values: Sequence[Value], match: Match) -> Iterator[Match]:
    if not wanted:
        yield match
        return
    for found in _value(wanted[0], values[0], match):
        yield from _all(wanted[1:], values[1:], found)
