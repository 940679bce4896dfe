"""Asking for a tensor's elements during translation, where a rank or the graph depends on them.

Answers are replayed in the order in which they are needed. At the first value without one,
translation stops, and gives a probe: the module that computes that tensor from the model's inputs.

A probe has no open loops or branches. A tensor inside one is computed outside it, where the model
itself might not compute it at all, so such a probe is tentative: its failure is an answer too.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar

import numpy as np

from opweld.dtypes import Array, i64
from opweld.errors import Error, Unsupported
from opweld.ir import (
    Block,
    Builder,
    Module,
    Operation,
    Size,
    Symbol,
    TensorType,
    Value,
    current_builder,
    yield_,
)
from opweld.ir.requirements import check_limits
from opweld.ir.sizes import product, substitute, symbols_in
from opweld.limits import most_operations
from opweld.opset import known_array, name_size, reshape, tensor_of
from opweld.opset.assertions import ensure
from opweld.opset.folding import FoldingBuilder
from opweld.passes.portable.simplify import remove_dead_code
from opweld.runtime.specialisation import (
    ANSWER,
    TENTATIVE_ANSWER,
    ZERO_IN_SHAPE,
    Answer,
    Fault,
    Specialisation,
)

_MOST_ELEMENTS = 64
_DEEPEST_KEY = 6  # operations


class NeededValue(Exception):
    def __init__(self, subject: str, probe: Module) -> None:
        self.subject, self.probe = subject, probe


class Undecided(Exception):
    """A value is needed in a branch that may not run, so its condition must be settled first."""


class Specialiser:
    def __init__(self, specialisation: Specialisation, nodes: int) -> None:
        """`nodes` is the size of the model, which bounds the work of translating it."""
        self._built, self._most_built = 0, most_operations(nodes)
        self._answers = list(specialisation.answers)
        self._has_zero_sizes, self._assumed = specialisation.zero_sizes, set[Size]()
        self._known: dict[Hashable, Answer] = {}
        self._blocks: list[Block] = []  # those being filled, outermost first
        self._open_branches = 0
        self.consulted = 0  # how many times it has answered

    def module_or_probe(self, build: Callable[[], Module]) -> tuple[Module, str]:
        """What `build` makes with a `SpecialisingBuilder`, or else a probe and what it finds."""
        token = _specialiser.set(self)
        try:
            return build(), ""
        except NeededValue as needed_value:
            return needed_value.probe, needed_value.subject
        finally:
            _specialiser.reset(token)

    @contextmanager
    def filling(self, block: Block) -> Iterator[None]:
        self._blocks.append(block)
        try:
            yield
        finally:
            self._blocks.pop()

    @contextmanager
    def in_branches(self) -> Iterator[None]:
        self._open_branches += 1
        try:
            yield
        finally:
            self._open_branches -= 1

    def count_operation(self) -> None:
        self._built += 1
        if self._built > self._most_built:
            raise Unsupported(f"translating the model takes over {self._most_built:,} operations")

    def elements(self, x: Value, subject: str) -> Sequence[float]:
        key = _structure(x, _DEEPEST_KEY)
        if key not in self._known:
            if self._open_branches:
                raise Undecided
            if self.varies(x):
                raise Unsupported(f"{subject} must be the same on every trip of a loop")
            if not self._answers:
                raise NeededValue(subject, self._probe(x))
            self._known[key] = self._answers.pop(0)
        self.consulted += 1
        if isinstance(answer := self._known[key], Fault):
            raise Error(*answer)
        return answer

    @property
    def input_sizes(self) -> Sequence[Symbol]:
        return self._blocks[0].defines

    def assumes_no_zero(self, margin: Size) -> bool:
        """Whether this variant takes `margin` not to be negative, and so checks that first of all.

        Only what the inputs' shapes decide can be checked in time to choose another variant.
        """
        if self._has_zero_sizes or (spelt := self._in_input_sizes(margin)) is None:
            return False
        if spelt not in self._assumed:
            self._assumed.add(spelt)
            top = self._blocks[0]
            with Builder(top, top.first, current_builder().location):
                ensure(spelt, ZERO_IN_SHAPE)
        return True

    def _in_input_sizes(self, size: Size) -> Size | None:
        """The same size, spelt with only the inputs' own symbols, if it can be."""
        if not set(symbols_in(size)) <= set(self.input_sizes):
            names = [op for block in self._blocks for op in block if op.definition is name_size]
            with suppress(Error):  # it has grown too long
                for op in reversed(names):
                    if op.defines[0] in symbols_in(size):
                        size = substitute(size, {op.defines[0]: op.attributes["size"]})
        return size if set(symbols_in(size)) <= set(self.input_sizes) else None

    def varies(self, x: Value) -> bool:
        """Whether it may differ between the trips of a loop that is being built."""
        return x in self._invariants()[1]

    def _invariants(self) -> tuple[list[Operation], set[Value | Symbol]]:
        """What the open regions hold that is the same on every trip of the loops, and the rest."""
        kept, varying = list[Operation](), set[Value | Symbol]()
        for body in self._blocks[1:]:
            varying.update(body.arguments, body.defines)
            for op in body:
                whole = [op, *(inner for block in op.blocks for inner in block.walk())]
                if all(varying.isdisjoint((*each.operands, *each.symbols)) for each in whole):
                    kept.append(op)
                else:
                    varying.update(op.results, op.defines)
        return kept, varying

    def _probe(self, x: Value) -> Module:
        top, *regions = self._blocks
        body = Block((argument.type for argument in top.arguments), top.defines)
        twins = dict(zip(top.arguments, body.arguments, strict=True))
        for argument, twin in twins.items():
            twin.name = argument.name
        for op in (*top, *self._invariants()[0]):
            body.insert(op.clone(twins))
        Builder(body).create(yield_, [twins[x]])
        remove_dead_code(probe := Module(body, (TENTATIVE_ANSWER if regions else ANSWER,)))
        return probe


class SpecialisingBuilder(FoldingBuilder):
    """Tells the specialiser of every operation and every open block, whoever builds it."""

    def infer(self, op: Operation) -> tuple[TensorType, ...]:
        specialiser().count_operation()
        types = super().infer(op)
        for type in types:
            check_limits(type.shape)
        return types

    def fill(self, block: Block, body: Callable[..., Value | Sequence[Value]]) -> Block:
        for argument in block.arguments:
            check_limits(argument.shape)
        with specialiser().filling(block):
            return super().fill(block, body)


_specialiser: ContextVar[Specialiser] = ContextVar("specialiser")


def _structure(x: Value, depth: int) -> Hashable:
    """Equal for values that are made alike, so that one answer serves them all."""
    op = x.producer
    if op is None or op.regions or not depth:
        return x
    if (array := known_array(x)) is not None:
        return (x.type, array.tobytes()) if array.size <= _MOST_ELEMENTS else x
    return (op.definition, repr(op.attributes), *(_structure(y, depth - 1) for y in op.operands))


def specialiser() -> Specialiser:
    return _specialiser.get()


def decided(x: Value, subject: str) -> Array:
    """The elements of a small tensor: a constant's, or else those that it has in this call."""
    if (array := known_array(x)) is not None:
        return array
    shape = decided_sizes(x.shape, subject)
    if (count := int(np.prod(shape))) > _MOST_ELEMENTS:
        raise Unsupported(f"{subject} must be constant, or have at most {_MOST_ELEMENTS} elements")
    elements = specialiser().elements(reshape(x, shape=(product(shape),)), subject) if count else ()
    return np.array(elements, x.dtype.numpy).reshape(shape)


def decided_sizes(sizes: Sequence[Size], subject: str) -> tuple[int, ...]:
    if all(isinstance(size, int) for size in sizes):
        return tuple(size for size in sizes if isinstance(size, int))
    return tuple(decided(tensor_of(list(sizes), i64), subject).tolist())
