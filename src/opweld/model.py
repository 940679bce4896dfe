"""Loading a model, and calling it."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

from opweld.dsl.target import host
from opweld.dtypes import Array
from opweld.errors import Error
from opweld.runtime import cache
from opweld.runtime.image import Image, TensorInfo
from opweld.runtime.program import Executor, Program
from opweld.runtime.threads import thread_count

__all__ = ["Executor", "Model", "load"]

_MOST_VARIANTS = 8


class Model:
    """A compiled model. It takes any sizes that it declares, and many threads may share it."""

    def __init__(self, source: Path | bytes, threads: int, optimise: bool) -> None:
        """Use `load`."""
        self._threads = threads
        self._program = _program(source, threads, optimise, ())
        self._variant = lru_cache(_MOST_VARIANTS)(partial(_program, source, threads, optimise))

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
    path: str | os.PathLike[str] | bytes, threads: int | None = None, *, optimise: bool = True
) -> Model:
    """Compile an ONNX model, or take it from the disk cache.

    Args:
        path: the model's file, or its bytes.
        threads: how many threads a call may use. By default, as many as there are cores for.
        optimise: False turns off every optional pass, to rule them out as the cause of a fault.
    """
    if not isinstance(path, str | bytes | os.PathLike):
        raise Error(f"a model is a path or bytes, not a {type(path).__name__}")
    source = path if isinstance(path, bytes) else Path(path).absolute()
    return Model(source, thread_count(threads), optimise)


def _program(
    source: Path | bytes, threads: int, optimise: bool, overridden: tuple[str, ...]
) -> Program:
    try:
        entry = cache.Entry(source, host(), (optimise, overridden))
    except OSError as error:
        raise Error(f"cannot read {error.filename}: {error.strerror}") from None
    image = entry.load()
    if image is None:
        image = _compile(source, threads, optimise, overridden)
        entry.save(image)
    return Program(image, threads)


def _compile(
    source: Path | bytes, threads: int, optimise: bool, overridden: tuple[str, ...]
) -> Image:
    # Imported here so that a warm start loads neither onnx nor the compiler.
    from opweld.compiler.driver import Compilation
    from opweld.formats import onnx

    module, overridable, files, size_names = onnx.read(source, overridden)
    image = Compilation(module, host(), threads, optimise=optimise).image()
    outputs = tuple(map(TensorInfo.with_names, image.interface.outputs, size_names))
    interface = replace(image.interface, outputs=outputs, overridable=overridable, files=files)
    return replace(image, interface=interface)
