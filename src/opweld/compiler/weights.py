"""Bringing a program's weights into memory, which waits until its kernels have been emitted.

LLVM then compiles those meanwhile. The weights are prepared in batches, so only a few are in memory
in both forms.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import NamedTuple, TypeAlias

import numpy as np

from opweld.dtypes import Array
from opweld.ir import Block, Builder, Module, Operation, Value, yield_
from opweld.ir.lazy import FileArray, LazyArray
from opweld.ir.sizes import estimate, product
from opweld.opset import constant
from opweld.runtime.executor import run_into
from opweld.runtime.image import Image, Spool, offsets_of, suballocate
from opweld.runtime.program import Program
from opweld.runtime.system import pages
from opweld.runtime.workspace import Workspace

Weight: TypeAlias = Array | LazyArray

_BATCH_BYTES = 16 << 20  # that are read from files; each batch costs a host program
_LOADED_DISCOUNT = 8  # weights that are in memory already go in batches that many times as large


class PendingImage(NamedTuple):
    """A program whose code is being compiled. `finish` takes its weights, once they are placed."""

    weights: Sequence[Weight]
    finish: Callable[[list[Array]], Image]


def gathered(weights: Sequence[Weight], spool: Spool | None = None) -> list[Array]:
    """The weights in memory that the model owns, or else in the file that `spool` writes."""
    if spool and (mapped := spool([x.nbytes for x in weights], _in_pieces(weights))):
        return mapped
    return _placed(weights, lambda weight: not isinstance(weight, _Prepared))


def order_of(weight: Weight) -> int:
    """`gathered` needs the weights sorted by this, to have one batch in memory at a time."""
    return weight.number if isinstance(weight, _Prepared) else -1


def prepared(
    module: Module, start: Callable[[Module], PendingImage], threads: int | None
) -> list[LazyArray]:
    """The outputs of a module that has no inputs. All are computed when the first is needed."""
    types = [(x.dtype.numpy, tuple(map(estimate, x.shape))) for x in module.outputs]
    batches = [(_lengths(batch), start(batch)) for batch in _batches(module)]
    preparation = _Preparation(batches, threads)
    return [_Prepared(*type, number, preparation) for number, type in enumerate(types)]


def _lengths(module: Module) -> list[int]:
    return [x.dtype.bytes * estimate(product(x.shape)) for x in module.outputs]


@dataclass(eq=False)
class _Preparation:
    batches: list[tuple[list[int], PendingImage]]  # each with the bytes of its outputs
    threads: int | None

    @cached_property
    def outputs(self) -> list[Array]:
        places = iter(suballocate([n for lengths, _ in self.batches for n in lengths]))
        return list(self._computed(lambda lengths: [next(places) for _ in lengths]))

    def one_by_one(self) -> Iterator[Array]:
        """The outputs, in memory that the next batch reuses."""
        memory = _room_for_any(lengths for lengths, _ in self.batches)
        return self._computed(lambda lengths: suballocate(lengths, memory))

    def _computed(self, place: Callable[[list[int]], list[Array]]) -> Iterator[Array]:
        from_files = ([x.nbytes for x in each.weights if _in_file(x)] for _, each in self.batches)
        staging, workspaces = _room_for_any(from_files), list[Workspace]()
        for lengths, (weights, finish) in self.batches:
            program = Program(finish(_placed(weights, _in_file, staging)), self.threads)
            program.spare_workspaces = workspaces
            run_into(program, {}, outputs := place(lengths))
            yield from outputs


def _room_for_any(batches: Iterable[list[int]]) -> Array:
    return pages.allocate("the model", max(offsets_of(lengths)[-1] for lengths in batches))


@dataclass(frozen=True, eq=False)
class _Prepared(LazyArray):
    number: int
    preparation: _Preparation = field(repr=False)

    def __array__(self, dtype: object = None, copy: object = None) -> Array:
        return self.preparation.outputs[self.number].view(self.dtype).reshape(self.shape)


def _in_pieces(weights: Sequence[Weight]) -> Iterator[Iterable[Array]]:
    """Each weight, in memory that lasts only until the next piece is asked for."""
    for preparation, run in groupby(weights, lambda x: isinstance(x, _Prepared) and x.preparation):
        if preparation:
            uses = Counter(map(order_of, run))
            for number, output in enumerate(preparation.one_by_one()):
                yield from [[output]] * uses[number]
        else:
            for x in run:
                yield x.pieces(pages.HUGE_PAGE) if isinstance(x, FileArray) else [np.asarray(x)]


def _in_file(weight: object) -> bool:
    return isinstance(weight, FileArray)


def _placed(
    weights: Sequence[Weight], moves: Callable[[Weight], bool], memory: Array | None = None
) -> list[Array]:
    """Those that `moves` picks go into one block of memory. The others stay where they are."""
    places = iter(suballocate([x.nbytes for x in weights if moves(x)], memory))
    return [
        _moved(x, next(places)) if moves(x) else np.require(x, None, ["C", "A"]) for x in weights
    ]


def _moved(weight: Weight, place: Array) -> Array:
    if isinstance(weight, FileArray):
        weight.read_into(place)
    else:
        place.view(weight.dtype).reshape(weight.shape)[...] = weight
    return place


def _batches(module: Module) -> Iterator[Module]:
    """Modules that give its outputs between them, in order."""
    ops, outputs, read = set[Operation](), list[Value](), 0
    for output in module.outputs:
        more = _needed(output, ops)
        if read and (added := _bytes_read(more)) and read + added > _BATCH_BYTES:
            yield _extracted(ops, outputs)
            ops, outputs, read, more = set(), [], 0, _needed(output, set())
        ops |= more
        outputs.append(output)
        read += _bytes_read(more)
    yield _extracted(ops, outputs)


def _needed(value: Value, known: set[Operation]) -> set[Operation]:
    """The operations that the value depends on, beyond those that are known."""
    found, pending = set[Operation](), [value]
    while pending:
        if (op := pending.pop().producer) and op not in found and op not in known:
            found.add(op)
            pending += op.operands
    return found


def _bytes_read(ops: set[Operation]) -> int:
    weights = (op.attributes["value"] for op in ops if op.definition is constant)
    return sum(x.nbytes if _in_file(x) else x.nbytes // _LOADED_DISCOUNT for x in weights)


def _extracted(ops: set[Operation], outputs: Sequence[Value]) -> Module:
    body, clones = Block(), dict[Value, Value]()
    for op in sorted(ops, key=lambda op: op.position):
        body.insert(op.clone(clones))
    Builder(body).create(yield_, [clones[value] for value in outputs])
    return Module(body, tuple(map(str, range(len(outputs)))))
