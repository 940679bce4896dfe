"""Loading a model, and calling it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from opweld.dsl.target import host
from opweld.dtypes import Array
from opweld.errors import Error
from opweld.runtime import cache
from opweld.runtime.executor import Executor
from opweld.runtime.image import Image, TensorInfo
from opweld.runtime.program import Program
from opweld.runtime.threads import thread_count

if TYPE_CHECKING:
    from opweld.formats.imported import Operators
    from opweld.ir import Module
    from opweld.rewrite import Rule

__all__ = ["Executor", "Model", "load"]

Source: TypeAlias = "str | os.PathLike[str] | bytes | Module"
_MOST_VARIANTS = 8


class Model:
    """A compiled model. It takes any sizes that it declares, and many threads may share it."""

    def __init__(self, recipe: _Recipe) -> None:
        """Use `load`."""
        self._threads = recipe.threads
        self._program = recipe.program()
        self._variant = lru_cache(_MOST_VARIANTS)(recipe.program)

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        """The `name`, `dtype` and `shape` of each input that a call must give."""
        return self._program.interface.inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self._program.interface.outputs

    @property
    def threads(self) -> int:
        return self._threads

    def plan(self, inputs: Mapping[str, object]) -> Executor:
        """Validate the inputs and work out every size, without computing anything."""
        if not isinstance(inputs, Mapping):
            raise Error(f"inputs must map names to arrays, but a {type(inputs).__name__} was given")
        program = self._program
        if overridden := tuple(name for name in program.interface.overridable if name in inputs):
            program = self._variant(overridden)
        return Executor(program, inputs)

    def run(self, inputs: Mapping[str, object]) -> dict[str, Array]:
        """The outputs by name, in the model's order. Each is a fresh array."""
        return self.plan(inputs).run()

    def report(self) -> str:
        """What was recognised and fused, the kernels, the workspace, and anything slow."""
        lines = [self._program.interface.report, f"threads:   {self._threads}"]
        if variants := self._variant.cache_info().currsize:
            lines.append(f"variants:  {variants} more compiled, for overridden initializers")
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
        path: an `.onnx`, `.pt2` or `.opw` file, the bytes of an ONNX model, or a `Module`.
        threads: how many threads a call may use. By default, as many as there are cores for.
        optimise: False turns off every optional pass, to rule them out as the cause of a fault.
        rules: rewrite rules of your own, which are tried before the built-in ones.
        operators: your translations of ONNX operators, by a name such as "com.example.Swish".
    """
    return Model(
        _Recipe(
            as_source(path), thread_count(threads), optimise, checked_rules(rules), operators or {}
        )
    )


def as_source(path: Source) -> Path | bytes | Module:
    if isinstance(path, str | os.PathLike):
        return Path(path).absolute()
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

    def program(self, overridden: tuple[str, ...] = ()) -> Program:
        entry = self._cache_entry(overridden)
        image = entry.load() if entry else None
        if image is None:
            image, only_built_ins = self._compile(overridden)
            if entry and only_built_ins:
                entry.save(image)
        return Program(image, self.threads)

    def _cache_entry(self, overridden: tuple[str, ...]) -> cache.Entry | None:
        """There is none where a user's code takes part, since no key could tell that it changed."""
        if self.rules or self.operators or not isinstance(self.source, Path | bytes):
            return None
        try:
            return cache.Entry(self.source, host(), (self.optimise, overridden))
        except OSError as error:
            raise Error(f"cannot read {error.filename}: {error.strerror}") from None

    def _compile(self, overridden: tuple[str, ...]) -> tuple[Image, bool]:
        # Imported here so that a warm start loads neither onnx nor the compiler.
        from opweld.compiler.driver import Compilation
        from opweld.formats.reading import read_model

        module, files, overridable, names, _ = read_model(self.source, self.operators, overridden)
        only_built_ins = all(op.definition.is_built_in for op in module.walk())
        image = Compilation(
            module, host(), self.threads, optimise=self.optimise, rules=self.rules
        ).image()
        outputs = tuple(
            info.with_names(names.get(info.name, {})) for info in image.interface.outputs
        )
        interface = replace(image.interface, outputs=outputs, overridable=overridable, files=files)
        return replace(image, interface=interface), only_built_ins
