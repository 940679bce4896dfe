"""Finding the program for a call that a model's first program cannot take as it is.

Where a rank or the graph itself depends on a call, the compiler gives a probe: a program that
computes the tensor in question. Its result is the next fact, until a whole program comes.
"""

from __future__ import annotations

import itertools
import secrets
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from opweld.dtypes import Array, DType
from opweld.errors import Error
from opweld.runtime import containers
from opweld.runtime.executor import Executor, as_tensor, refuse_names
from opweld.runtime.facts import NO_FACTS, RANDOM_STATE, Facts
from opweld.runtime.image import Description, TensorInfo
from opweld.runtime.program import Program
from opweld.runtime.streams import Stream

_MOST_VARIANTS, _MOST_PROBES = 8, 256


class Variants:
    def __init__(self, compile_: Callable[[Facts], Program]) -> None:
        self._compile, self._lock = compile_, threading.Lock()
        self._kept: dict[Facts, Program] = {}  # the least recently used first
        self.first = compile_(NO_FACTS)
        assert self.first.interface.description is not None
        self.description: Description = self.first.interface.description
        self._entropy, self._runs = secrets.randbits(63), itertools.count()

    def __len__(self) -> int:
        return sum(not program.interface.question for program in list(self._kept.values()))

    def _program(self, facts: Facts) -> Program:
        if facts == NO_FACTS:
            return self.first
        with self._lock:
            self._kept[facts] = program = self._kept.pop(facts, None) or self._compile(facts)
            is_probe = bool(program.interface.question)
            alike = [k for k, p in self._kept.items() if bool(p.interface.question) == is_probe]
            if len(alike) > (_MOST_PROBES if is_probe else _MOST_VARIANTS):
                del self._kept[alike[0]]
        return program

    def resolve(self, inputs: Mapping[str, Any]) -> tuple[Facts, Program, dict[str, Any]]:
        """The facts of a call, its program, and the tensors that this takes."""
        facts, tensors = self._marshal(inputs)
        tensors[RANDOM_STATE] = np.array([self._entropy, next(self._runs)], np.int64)
        while True:
            program = self._program(facts)
            feeds = {name: tensors[name] for name, _ in program.inputs}
            if not program.interface.question:
                return facts, program, feeds
            (answer,) = Executor(program, feeds).run().values()
            facts = facts._replace(answers=(*facts.answers, tuple(answer.ravel().tolist())))

    def _marshal(self, inputs: Mapping[str, Any]) -> tuple[Facts, dict[str, Any]]:
        tensors = {name: x for name, x in inputs.items() if x is not None}
        description = self.description
        overridden = [info for info in description.overridable if info.name in tensors]
        wanted = [x for x in description.inputs if x.name in tensors or not x.is_optional]
        names = [info.name for info in (*wanted, *overridden)]
        if tensors.keys() != set(names):
            raise refuse_names(names, tensors)
        ranks: list[tuple[str, int | None]] = []
        sizes: set[tuple[str, int]] = set()
        for info in (*wanted, *overridden):
            name, dtype = info.name, DType.named(info.dtype).numpy
            if info.is_sequence:
                items = [as_tensor(name, item, dtype) for item in _items(info, tensors[name])]
                tensors |= containers.taken_apart(name, items, dtype)
                found = {item.ndim for item in items} or {len(info.shape)}
                ranks.append((name, found.pop() if len(found) == 1 else None))
                continue
            tensor = as_tensor(name, tensors[name], dtype)
            named = zip(info.shape, tensor.shape, strict=False)
            sizes.update((size, actual) for size, actual in named if isinstance(size, str))
            if not info.is_plain:
                ranks.append((name, tensor.ndim))
        is_open = not all(info.is_plain for info in (*description.inputs, *overridden))
        differ = description.names_are_hints and len(dict(sizes)) < len(sizes)
        replaced = tuple(info.name for info in overridden)
        return Facts(replaced, tuple(ranks) if is_open else None, differ), tensors


def _items(info: TensorInfo, given: Any) -> Sequence[Any]:
    if not isinstance(given, list | tuple):
        raise Error(f'input "{info.name}" must be a list of tensors, not a {type(given).__name__}')
    return given


class VariantExecutor(Executor):
    """Each later run draws new random numbers, and makes sure that its variant still holds."""

    def __init__(self, variants: Variants, inputs: Mapping[str, object]) -> None:
        self._variants, self._inputs = variants, dict(inputs)
        super().__init__(*variants.resolve(inputs)[1:])

    def run(self, workspace: Any = None, stream: Stream | None = None) -> dict[str, Array]:
        self.rebind()
        if stream is None:
            return self.run_as_planned(workspace)
        if any(map(containers.is_piece, self.outputs)):
            raise Error("a model that gives a sequence or an optional cannot run on a stream")
        return super().run(workspace, stream)

    def run_as_planned(self, workspace: Any = None) -> dict[str, Array]:
        return containers.put_together(super().run(workspace))

    def rebind(
        self, inputs: Mapping[str, object] | None = None, outputs: Mapping[str, Any] | None = None
    ) -> None:
        given = {**self._inputs, **(inputs or {})}
        _, program, feeds = self._variants.resolve(given)
        if program.interface != self._program.interface:
            raise Error("these inputs need another variant of the model, and so a new plan")
        super().rebind(feeds, outputs)
        self._inputs = given
