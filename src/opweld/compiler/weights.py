"""Bringing a program's weights into memory, which waits until its kernels have been emitted.

LLVM then compiles those meanwhile. The weights are prepared in batches, so only a few are in memory
in both forms.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from opweld.dtypes import Array
from opweld.ir import Block, Builder, Module, Operation, Value, yield_
from opweld.ir.lazy import FileArray, LazyArray
from opweld.ir.sizes import estimate, product
from opweld.runtime.executor import run_into
from opweld.runtime.image import Image, offsets_of, suballocate
from opweld.runtime.program import Program
from opweld.runtime.system import pages
from opweld.runtime.workspace import Workspace

Weight: TypeAlias = Array | LazyArray

_BATCH_BYTES = 16 << 20  # that are read from files; each batch costs a host program


class PendingImage(NamedTuple):
    """A program whose code is being compiled. `finish` takes its weights, once they are placed."""

    weights: Sequence[Weight]
    finish: Callable[[list[Array]], Image]


def gathered(weights: Sequence[Weight]) -> list[Array]:
    """The weights in memory that the model owns."""
    return _placed(weights, lambda weight: not isinstance(weight, _Prepared))


def prepared(
    module: Module, start: Callable[[Module], PendingImage], threads: int | None
) -> list[LazyArray]:
    """The outputs of a module that has no inputs. All are computed when the first is needed."""
    types = [(x.dtype.numpy, tuple(map(estimate, x.shape))) for x in module.outputs]
    places = suballocate([x.dtype.bytes * estimate(product(x.shape)) for x in module.outputs])
    preparation = _Preparation(list(map(start, _batches(module))), places, threads)
    return [_Prepared(*type, place, preparation) for type, place in zip(types, places, strict=True)]


@dataclass
class _Preparation:
    batches: list[PendingImage]
    places: list[Array]
    threads: int | None

    def run(self) -> None:
        if not self.batches:
            return
        from_files = ([x.nbytes for x in each.weights if _in_file(x)] for each in self.batches)
        staging = pages.allocate("the model", max(offsets_of(each)[-1] for each in from_files))
        places, workspaces = iter(self.places), list[Workspace]()
        for weights, finish in self.batches:
            program = Program(finish(_placed(weights, _in_file, staging)), self.threads)
            program.spare_workspaces = workspaces
            run_into(program, {}, [next(places) for _ in program.outputs])
        self.batches = []


@dataclass(frozen=True, eq=False)
class _Prepared(LazyArray):
    place: Array = field(repr=False)
    preparation: _Preparation = field(repr=False)

    def __array__(self, dtype: object = None, copy: object = None) -> Array:
        self.preparation.run()
        return self.place.view(self.dtype).reshape(self.shape)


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
    return sum(x.nbytes for op in ops for x in op.attributes.values() if _in_file(x))


def _extracted(ops: set[Operation], outputs: Sequence[Value]) -> Module:
    body, clones = Block(), dict[Value, Value]()
    for op in sorted(ops, key=lambda op: op.position):
        body.insert(op.clone(clones))
    Builder(body).create(yield_, [clones[value] for value in outputs])
    return Module(body, tuple(map(str, range(len(outputs)))))
