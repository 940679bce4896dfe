"""Loading a model, and calling it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from opweld.dsl.target import host
from opweld.dtypes import Array
from opweld.errors import Error
from opweld.formats.paddle.files import graph_file
from opweld.runtime import cache
from opweld.runtime.containers import is_piece
from opweld.runtime.executor import Executor
from opweld.runtime.facts import NO_FACTS, RANDOM_STATE, Facts
from opweld.runtime.image import Image, TensorInfo
from opweld.runtime.pinning import FileChanged, PinnedFiles
from opweld.runtime.program import Program
from opweld.runtime.threads import thread_count
from opweld.variants import VariantExecutor, Variants

if TYPE_CHECKING:
    from opweld.compiler.tracing import Tracer
    from opweld.formats.imported import Operators
    from opweld.ir import Module
    from opweld.rewrite import Rule

__all__ = ["Executor", "Model", "load"]

Source: TypeAlias = "str | os.PathLike[str] | bytes | Module"
_HUB = "hf:"
# The most bytes of a model's files to keep in memory: if calls are sure to need variants, or not.
_WORTH_KEEPING, _FREE_TO_KEEP = 2**30, 2**20


class Model:
    """A compiled model. It takes any sizes that it declares, and many threads may share it."""

    def __init__(self, recipe: _Recipe) -> None:
        """Use `load`."""
        self._threads, self._variants = recipe.threads, recipe.variants()
        self._program = program = self._variants.first
        self._overridable = frozenset(info.name for info in self._variants.description.overridable)
        self._is_direct = not (
            program.interface.question
            or RANDOM_STATE in dict(program.inputs)
            or any(is_piece(info.name) for info in program.interface.outputs)
        )

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        """The `name`, `dtype` and `shape` of each input that a call must give."""
        return self._variants.description.inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self._variants.description.outputs

    @property
    def threads(self) -> int:
        return self._threads

    def plan(self, inputs: Mapping[str, object]) -> Executor:
        """Validate the inputs and work out every size, without computing any result."""
        return self._direct(inputs) or VariantExecutor(self._variants, inputs)

    def run(self, inputs: Mapping[str, object]) -> dict[str, Array]:
        """The outputs by name, in the model's order. Each is a fresh array."""
        executor = self._direct(inputs)
        return executor.run() if executor else self._variants.run(inputs)

    def _direct(self, inputs: Mapping[str, object]) -> Executor | None:
        """An executor, unless the call is known to need more than the first program."""
        if not isinstance(inputs, Mapping):
            raise Error(f"inputs must map names to arrays, but a {type(inputs).__name__} was given")
        if not (self._is_direct and self._overridable.isdisjoint(inputs)):
            return None
        try:
            return Executor(self._program, inputs)
        except Error as refusal:
            try:  # exporters give one name to sizes that need not be equal
                return VariantExecutor(self._variants, inputs)
            except Error as error:
                raise (error if isinstance(error, FileChanged) else refusal) from None

    def report(self) -> str:
        """What was recognised and fused, the kernels, the workspace, and anything slow."""
        interface = self._program.interface
        waiting = f"slow:      compiled when it is called, for {interface.question}"
        lines = [waiting if interface.question else interface.report, f"threads:   {self._threads}"]
        if count := len(self._variants):
            lines.append(f"variants:  {count} more compiled, for what only a call could tell")
        return "\n".join(lines)


def load(
    path: Source,
    threads: int | None = None,
    *,
    optimise: bool = True,
    rules: Sequence[Rule] = (),
    operators: Operators | None = None,
) -> Model:
    """Compile a model, or take it from the disk cache.

    Args:
        path: an `.onnx`, `.pt2` or `.opw` file, a Paddle model's folder or either of its files,
            the bytes of an ONNX model, a `Module`, or `hf:owner/repository/file` for a model on
            the Hugging Face Hub.
        threads: how many threads a call may use. By default, as many as there are cores for.
        optimise: False turns off every optional pass, to rule them out as the cause of a fault.
        rules: rewrite rules of your own, which are tried before the built-in ones.
        operators: your translations of ONNX operators, by a name such as "com.example.Swish".
    """
    source, own = as_source(path), dict(operators or {})
    return Model(_Recipe(source, thread_count(threads), optimise, checked_rules(rules), own))


def load_traced(
    path: Source, threads: int | None, tracer: Tracer, rules: Sequence[Rule], operators: Operators
) -> Model:
    """A model whose calls log their kernels."""
    return Model(_Recipe(as_source(path), thread_count(threads), True, rules, operators, tracer))


def as_source(path: Source) -> Path | bytes | Module:
    if isinstance(path, str | os.PathLike):
        if os.fspath(path).startswith(_HUB):
            from opweld.formats import hub

            return hub.download(Path(os.fspath(path).removeprefix(_HUB)).as_posix())
        return graph_file(Path(path).absolute())
    if not isinstance(path, bytes):
        from opweld.ir import Module

        if not isinstance(path, Module):
            raise Error(f"a model is a path, bytes or a Module, not a {type(path).__name__}")
    return path


def checked_rules(rules: Sequence[Rule]) -> tuple[Rule, ...]:
    if rules:
        from opweld.rewrite import Rule

        if not isinstance(rules, Sequence) or not all(isinstance(each, Rule) for each in rules):
            raise Error("rules must be a list of functions that @opweld.rule(...) decorates")
    return tuple(rules)


@dataclass(frozen=True, eq=False)
class _Recipe:
    source: Path | bytes | Module
    threads: int
    optimise: bool
    rules: Sequence[Rule]
    operators: Operators
    tracer: Tracer | None = None

    def variants(self) -> Variants:
        if not isinstance(self.source, Path):
            return Variants(self.program(NO_FACTS), self.program)
        pinned = PinnedFiles(self.source)
        first = self.program(NO_FACTS)
        pinned.keep(
            first.interface.files, _WORTH_KEEPING if first.interface.question else _FREE_TO_KEEP
        )

        def later(facts: Facts) -> Program:
            with pinned.as_loaded() as path:
                return replace(self, source=path).program(facts)

        return Variants(first, later)

    def program(self, facts: Facts) -> Program:
        entry = self._cache_entry(facts)
        image = entry.load() if entry else None
        if image is None:
            image, only_built_ins = self._compile(facts)
            if entry and only_built_ins:
                entry.save(image)
        return Program(image, self.threads)

    def _cache_entry(self, facts: Facts) -> cache.Entry | None:
        """There is none where a user's code takes part, since no key could tell that it changed."""
        if self.rules or self.operators or self.tracer or not isinstance(self.source, Path | bytes):
            return None
        try:
            return cache.Entry(self.source, host(), (self.optimise, facts))
        except OSError as error:
            raise Error(f"cannot read {error.filename}: {error.strerror}") from None

    def _compile(self, facts: Facts) -> tuple[Image, bool]:
        # Imported here so that a warm start loads neither onnx nor the compiler.
        from opweld.compiler.driver import Compilation
        from opweld.formats.reading import read_model

        imported = read_model(self.source, self.operators, facts)
        module = imported.module
        only_built_ins = all(op.definition.is_built_in for op in module.walk())
        image = Compilation(
            module,
            host(),
            self.threads,
            optimise=self.optimise,
            rules=self.rules,
            tracer=self.tracer,
        ).image()
        description = imported.described(image.interface)
        interface = replace(
            image.interface,
            description=description,
            question=imported.question,
            files=imported.files,
        )
        return replace(image, interface=interface), only_built_ins
