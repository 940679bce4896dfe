"""Finding a pattern, by backtracking along the data flow from one of its results."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from opweld.ir import Definition, Module, Operation, Trait, Value, check
from opweld.ir.lazy import LazyArray
from opweld.opset import constant, is_constant
from opweld.rewrite.pattern import Capture, Pattern, PatternFunction

Kind = Literal["edge", "topo", "op"]
_MOST_TERMS = 8  # of one sum or product in a pattern; every order of them is tried


@dataclass(frozen=True)
class Match:
    """One place where a pattern is found. `match["x"]` is what its parameter `x` stands for."""

    bindings: dict[str, Any]
    operations: tuple[Operation, ...]  # from the root backward, without constants
    results: tuple[Value, ...]  # one for each value that the pattern returns
    flaw: str = ""  # for a near miss, the one thing that differs

    def __getitem__(self, name: str) -> Any:
        return self.bindings[name]

    @property
    def is_closed(self) -> bool:
        """Whether only its results are used outside of it."""
        inside = set(self.operations)
        inner = (x for op in self.operations for x in op.results if x not in self.results)
        return all(user in inside or user.parent in inside for x in inner for user in x.users)


def match(
    pattern: PatternFunction, graph: Module, kind: Kind = "edge", *, shared: bool = False
) -> list[Match]:
    """Where a pattern occurs, at any depth. Of matches that overlap, the first is kept.

    Args:
        pattern: a function that builds the pattern from its parameters.
        graph: the module to search, which is not changed.
        kind: "edge" follows the data flow. "topo" also demands the pattern's order, and matches
            `if` and `while` with their bodies. "op" matches a single operation.
        shared: also match where an inner value is used outside the match.
    """
    check(isinstance(graph, Module), "the graph must be a Module, such as opweld.read gives")
    matcher, found, taken = Matcher(Pattern(pattern), kind), [], set[Operation]()
    for op in graph.walk():
        for each in matcher.at(op):
            if (shared or each.is_closed) and taken.isdisjoint(each.operations):
                found.append(each)
                taken.update(each.operations)
                break
    return found


class _State(NamedTuple):
    """A partial match. Its dictionaries are never changed, so backtracking undoes nothing."""

    values: dict[Value, Value]
    pairs: dict[Operation, Operation]
    captures: dict[str, Any]
    covered: tuple[Operation, ...]
    flaw: str | None  # None if no flaw is allowed; "" if one still is

    def binding(self, values: dict[Value, Value]) -> _State:
        return _State(self.values | values, self.pairs, self.captures, self.covered, self.flaw)

    def covering(self, *operations: Operation) -> _State:
        return _State(self.values, self.pairs, self.captures, self.covered + operations, self.flaw)


class Matcher:
    def __init__(self, pattern: Pattern, kind: Kind) -> None:
        check(kind in get_args(Kind), f'the kind must be "edge", "topo" or "op", not {kind!r}')
        single, nested = len(pattern.operations) == 1, any(op.regions for op in pattern.operations)
        check(kind != "op" or single, 'a pattern of kind "op" has exactly one operation')
        check(kind == "topo" or not nested, 'a pattern with regions needs the kind "topo"')
        self.pattern, self.kind, self._nested = pattern, kind, nested
        self._terms = {op: _terms(op) for op in pattern.operations}
        for op, terms in self._terms.items():
            fits = len(terms) <= _MOST_TERMS or not op.definition.has(Trait.ASSOCIATIVE)
            check(fits, f"a sum or product in a pattern has at most {_MOST_TERMS} terms")
        self._sources = {op: _makers(terms) for op, terms in self._terms.items()}

    def may_match(self, sources: set[Definition[...]]) -> bool:
        """A quick test, given `sources_of` an operation, that rules most patterns out."""
        return self._sources[self.pattern.root] <= sources

    def at(self, op: Operation, *, near: bool = False) -> Iterator[Match]:
        """Each match whose root is `op`. With `near`, those that have one flaw as well."""
        pattern, start = self.pattern, _State({}, {}, {}, (), "" if near else None)
        for rooted in self._operation(pattern.root, op, start):
            for state in self._other_results(pattern.outputs, rooted):
                if self._is_placed_well(state):
                    inputs = {name: state.values[x] for name, x in pattern.inputs.items()}
                    results = tuple(state.values[x] for x in pattern.outputs)
                    covered = tuple(dict.fromkeys(state.covered))
                    yield Match(inputs | state.captures, covered, results, state.flaw or "")

    def _value(self, wanted: Value, value: Value, state: _State) -> Iterator[_State]:
        source, op = wanted.producer, value.producer
        if wanted in state.values:
            if state.values[wanted] is value:
                yield state
            elif source is None and state.flaw == "":
                yield state._replace(flaw=f"{wanted.name} would stand for two different values")
        elif source is None:
            yield state.binding({wanted: value})
        elif op and op.definition is source.definition:
            same_result = source.results.index(wanted) == op.results.index(value)
            yield from self._operation(source, op, state) if same_result else ()

    def _operation(self, wanted: Operation, op: Operation, state: _State) -> Iterator[_State]:
        definition = wanted.definition
        if op.definition is not definition or len(op.results) != len(wanted.results):
            return
        results = dict(zip(wanted.results, op.results, strict=True))
        state = _State(state.values | results, state.pairs | {wanted: op}, *state[2:])
        if agreed := _attributes(wanted, op, state):
            if definition is constant:
                yield agreed
            else:
                for joined in self._operands(wanted, op, agreed):
                    yield from self._regions(wanted, op, joined) if op.regions else [joined]

    def _operands(self, wanted: Operation, op: Operation, state: _State) -> Iterator[_State]:
        terms, commutes = self._terms[wanted], op.definition.has(Trait.COMMUTATIVE)
        for operands, opened in _bracketings(op.operands, len(terms), op.definition):
            if self._sources[wanted] <= _makers(operands):  # or no order of them could match
                found = state.covering(op, *opened)
                for order in itertools.permutations(operands) if commutes else [operands]:
                    yield from self._all(terms, order, found)

    def _all(
        self, wanted: Sequence[Value], values: Sequence[Value], state: _State
    ) -> Iterator[_State]:
        if not wanted:
            yield state
            return
        for found in self._value(wanted[0], values[0], state):
            yield from self._all(wanted[1:], values[1:], found)

    def _regions(self, wanted: Operation, op: Operation, state: _State) -> Iterator[_State]:
        def outline(holder: Operation) -> list[tuple[int, int]]:
            return [(len(block.arguments), len(block.yielded)) for block in holder.blocks]

        if outline(wanted) == outline(op):
            ours, theirs = ([x for b in each.blocks for x in b.arguments] for each in (wanted, op))
            state = state.binding(dict(zip(ours, theirs, strict=True)))
            ours, theirs = ([x for b in each.blocks for x in b.yielded] for each in (wanted, op))
            yield from self._all(ours, theirs, state)

    def _other_results(self, wanted: Sequence[Value], state: _State) -> Iterator[_State]:
        """A result that the root does not depend on is sought downstream of what is bound."""
        missing = next((x for x in wanted if x not in state.values), None)
        if missing is None:
            if len({state.values[x] for x in wanted}) == len(set(wanted)):
                yield state
            return
        candidates = dict.fromkeys(state.values.values())
        for _ in self.pattern.operations:
            candidates |= dict.fromkeys(y for x in candidates for op in x.users for y in op.results)
        for candidate in candidates:
            for found in self._value(missing, candidate, state):
                yield from self._other_results(wanted, found)

    def _is_placed_well(self, state: _State) -> bool:
        if self.kind != "topo":
            return True
        order = [state.pairs[op].position for op in self.pattern.operations if op in state.pairs]
        if not self._nested:
            return order == sorted(order)
        # A body matches only if the pattern has all of it, and takes its inputs from outside.
        bodies = [block for op in state.covered for block in op.blocks]
        inner = [op for block in bodies for op in list(block)[:-1] if op.definition is not constant]
        inputs = [state.values[x] for x in self.pattern.inputs.values()]
        outside = all(x.block not in bodies or is_constant(x) for x in inputs)
        same_depth = all(
            bool(a.parent) == (b.block in bodies)
            for a, b in state.pairs.items()
            if a.definition is not constant
        )
        return (
            order == sorted(order) and set(inner) <= set(state.covered) and outside and same_depth
        )


def _attributes(wanted: Operation, op: Operation, state: _State) -> _State | None:
    """The state with the attributes' captures and any flaw added, or None if they do not match."""
    for name, expected in wanted.attributes.items():
        actual = op.attributes[name]
        if isinstance(expected, Capture) and expected.name not in state.captures:
            state = state._replace(captures=state.captures | {expected.name: actual})
            continue
        expected = state.captures[expected.name] if isinstance(expected, Capture) else expected
        if not _agrees(name, expected, op):
            if state.flaw != "" or np.size(actual) > 8:
                return None
            subject = "a constant" if op.definition is constant else f"the {name} of {op.name}"
            state = state._replace(flaw=f"{subject} is {actual!s}, not {expected!s}")
    return state


def _agrees(name: str, expected: Any, op: Operation) -> bool:
    actual = op.attributes[name]
    if isinstance(actual, LazyArray):  # which is larger than any that a pattern spells out
        return actual is expected
    if isinstance(actual, np.ndarray):
        if isinstance(expected, int | float):
            return actual.size == 1 and _is_number(actual.reshape(()), expected)
        return np.array_equal(actual, expected)
    if isinstance(actual, float) and isinstance(expected, float):  # ONNX stores these in 32 bits
        return actual == expected or _is_number(np.array(actual, np.float32), expected)
    if name in ("axis", "axes") and op.operands:
        rank = op.operands[0].rank
        counted = sorted(axis + rank * (axis < 0) for axis in np.ravel(expected))
        return counted == list(np.ravel(actual))
    return bool(actual == (tuple(expected) if isinstance(expected, list) else expected))


def _is_number(scalar: Any, number: float) -> bool:
    """Exact for numbers that the dtype can hold. Others, such as √2, may be off by rounding."""
    actual = scalar.item()
    if actual == number or not isinstance(actual, float):
        return bool(actual == number)
    with np.errstate(over="ignore"):
        if float(np.array(number, scalar.dtype)) == number:
            return False
    step = np.nextafter(*np.array([1, 2], scalar.dtype)) - 1
    return math.isclose(actual, number, rel_tol=2 * float(step))


def _makers(values: Sequence[Value]) -> set[Definition[...]]:
    return {x.producer.definition for x in values if x.producer}


def sources_of(op: Operation) -> set[Definition[...]]:
    """The kinds of its operands' producers, and of theirs within a nested sum or product."""
    found, level = set(), [op]
    for _ in range(_MOST_TERMS if op.definition.has(Trait.ASSOCIATIVE) else 1):
        producers = dict.fromkeys(x.producer for each in level for x in each.operands if x.producer)
        found |= {producer.definition for producer in producers}
        level = [producer for producer in producers if producer.definition is op.definition]
        if not level:
            break
    return found


def _terms(op: Operation) -> list[Value]:
    """A pattern operation's operands, with nested sums or products flattened."""
    terms = []
    for operand in op.operands:
        inner = operand.producer
        nested = inner and inner.definition is op.definition and len(operand.uses) == 1
        if inner and nested and op.definition.has(Trait.ASSOCIATIVE):
            terms += _terms(inner)
        else:
            terms.append(operand)
    return terms


def _bracketings(
    values: Sequence[Value], count: int, definition: Definition[...], start: int = 0
) -> Iterator[tuple[Sequence[Value], tuple[Operation, ...]]]:
    """Each way to flatten `values` into `count` terms, with the nested operations that it opens."""
    if len(values) == count:
        yield values, ()
    elif len(values) < count and definition.has(Trait.ASSOCIATIVE):
        for i in range(start, len(values)):
            inner = values[i].producer
            if inner and inner.definition is definition:
                opened = [*values[:i], *inner.operands, *values[i + 1 :]]
                for terms, covered in _bracketings(opened, count, definition, i):
                    yield terms, (inner, *covered)
