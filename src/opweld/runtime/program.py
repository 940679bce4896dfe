"""Calling a compiled program. Python only marshals: validation and planning are native."""

from __future__ import annotations

import array
import ctypes
import math
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from opweld.dsl.linker import Library
from opweld.dtypes import Array, DType
from opweld.errors import Error, Status, Unsupported
from opweld.runtime import abi, callbacks, process
from opweld.runtime.image import Image, aligned_bytes

_POINTER = ctypes.c_void_p
_PLAN = ctypes.PYFUNCTYPE(ctypes.c_int32, _POINTER)  # too short to be worth releasing the GIL
_RUN = ctypes.CFUNCTYPE(ctypes.c_int32, _POINTER, _POINTER, ctypes.c_int64)
_CODES: dict[np.dtype[Any], int] = {}


def _address(tensor: Array) -> int:
    try:  # a quarter of the time of `tensor.ctypes`, but only for plain, writable arrays
        return ctypes.addressof(ctypes.c_char.from_buffer(tensor))  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return tensor.ctypes.data


def _as_tensor(name: str, given: object, dtype: np.dtype[Any]) -> Array:
    """An array that native code can read. Lists and Python numbers take the model's dtype."""
    try:
        tensor = np.asarray(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise Error(f'input "{name}" is not a tensor: {error}') from None
    if not hasattr(given, "dtype") and tensor.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            converted = tensor.astype(dtype)
        if DType.of(dtype).is_float or np.array_equal(converted, tensor):
            tensor = converted
    try:
        code = DType.of(tensor.dtype).code
    except Unsupported:
        raise Error(
            f'input "{name}" has dtype {tensor.dtype}, but the model takes {dtype}'
        ) from None
    if not (tensor.dtype.isnative and tensor.flags.aligned):
        tensor = tensor.astype(tensor.dtype.newbyteorder("="))
    _CODES[tensor.dtype] = code
    return tensor


class Program:
    """An image, linked into this process."""

    def __init__(self, image: Image, threads: int) -> None:
        self.interface = interface = image.interface
        self.runtime = process.runtime(image.runtime)
        self._library = Library(image.objects, [abi.PLAN, abi.RUN], self.runtime.exports)
        self.plan, self.run = _PLAN(self._library[abi.PLAN]), _RUN(self._library[abi.RUN])
        self._image = image  # whose weights and functions the code refers to
        self._weight_table = array.array("q", map(_address, image.weights))
        self.inputs = [(info.name, DType.named(info.dtype).numpy) for info in interface.inputs]
        self.outputs: list[tuple[str, np.dtype[Any], int, slice, bool]] = []
        word = abi.HEADER_WORDS
        for info, allocated in zip(interface.outputs, interface.allocated, strict=True):
            sizes = slice(word + 1, word + 1 + len(info.shape))
            self.outputs.append((info.name, DType.named(info.dtype).numpy, word, sizes, allocated))
            word = sizes.stop
        self.blank_frame = array.array("q", [0] * (word + interface.planned_sizes))
        self.blank_frame[abi.Word.THREADS] = threads
        self.blank_frame[abi.Word.POOL] = self.runtime.pool
        self.blank_frame[abi.Word.WEIGHTS] = self._weight_table.buffer_info()[0]
        self.blank_frame[abi.Word.CALLBACK] = callbacks.TRAMPOLINE
        self.spare_workspaces: list[tuple[Array, int]] = []

    def refuse_names(self, given: Mapping[str, object]) -> Error:
        names = [name for name, _ in self.inputs]
        missing = [f'input "{name}" is missing' for name in names if name not in given]
        unknown = [f'there is no input "{name}"' for name in given if name not in names]
        takes = ", ".join(f'"{name}"' for name in names) or "none"
        status = Status.MISSING_ARGUMENT if missing else Status.INVALID_ARGUMENT
        return Error(f"{'; '.join(missing + unknown)} (the model takes {takes})", status)


class Executor:
    """A planned call, bound to its inputs and outputs. Each run reads the inputs' contents anew.

    Attributes:
        workspace_size: the bytes of scratch memory that a run needs.
        outputs: the arrays that a run writes. One whose size depends on the data is None until
            then, and each run replaces it.
    """

    def __init__(self, program: Program, inputs: Mapping[str, object]) -> None:
        if len(inputs) != len(program.inputs):
            raise program.refuse_names(inputs)
        self._program, self._lock = program, threading.Lock()
        self._frame = frame = program.blank_frame[:]
        self._tensors: list[Array] = []
        for name, dtype in program.inputs:
            x: Any = inputs.get(name)
            if x is None:
                raise program.refuse_names({k: v for k, v in inputs.items() if v is not None})
            if type(x) is not np.ndarray or x.dtype not in _CODES or not x.flags.aligned:
                x = _as_tensor(name, x, dtype)
            self._tensors.append(x)
            frame.extend((_address(x), _CODES[x.dtype], x.ndim, *x.shape, *x.strides))
        self._address = frame.buffer_info()[0]
        if status := program.plan(self._address):
            raise self._failure(status)
        self.workspace_size: int = frame[abi.Word.WORKSPACE_SIZE]
        self.outputs: dict[str, Any] = {}
        for name, dtype, data, sizes, allocated in program.outputs:
            self.outputs[name] = None
            if not allocated:
                self.outputs[name] = output = _empty(f'output "{name}"', frame[sizes], dtype)
                self._tensors.append(output)
                frame[data] = _address(output)

    @property
    def allocates(self) -> bool:
        """Whether a run allocates memory beyond the workspace, for sizes that depend on data."""
        return self._program.interface.allocates

    def run(self, workspace: Any = None) -> dict[str, Array]:
        """Compute and return `outputs`.

        Args:
            workspace: a writable, contiguous buffer of at least `workspace_size` bytes. By default
                the model lends one.
        """
        if workspace is not None:
            memory = self._checked(workspace)
            return self._run(_address(memory), len(memory))
        spare = self._program.spare_workspaces
        try:
            memory, address = spare.pop()
        except IndexError:
            memory, address = aligned_bytes(0), 0
        if len(memory) < self.workspace_size:
            size = max(self.workspace_size, len(memory) * 3 // 2)
            memory = _empty("the workspace", [size], np.dtype(np.uint8))
            address = _address(memory)
        try:
            return self._run(address, len(memory))
        finally:
            spare.append((memory, address))

    def _checked(self, workspace: Any) -> Array:
        try:
            memory = np.frombuffer(workspace, np.uint8)
        except (TypeError, ValueError, BufferError) as error:
            raise Error(f"the workspace must be a contiguous buffer: {error}") from None
        if not memory.flags.writeable:
            raise Error("the workspace is read-only")
        if any(np.may_share_memory(memory, tensor) for tensor in self._tensors):
            raise Error("the workspace overlaps an input or an output")
        return memory

    def _run(self, workspace: int, size: int) -> dict[str, Array]:
        program, frame = self._program, self._frame
        with self._lock:
            if status := program.run(self._address, workspace, size):
                raise self._failure(status)
            for name, dtype, data, sizes, allocated in program.outputs:
                if allocated:
                    try:
                        output = self.outputs[name] = np.empty(frame[sizes], dtype)
                        ctypes.memmove(_address(output), frame[data], output.nbytes)
                    finally:
                        program.runtime.release(frame[data])
        return self.outputs

    def _failure(self, status: int) -> BaseException:
        text = ctypes.create_string_buffer(4096)
        self._program.runtime.describe(self._address, text, len(text))
        headline, newline, place = text.value.decode(errors="replace").partition("\n")
        cause = callbacks.take_failure()
        if cause and not isinstance(cause, Exception):
            return cause  # such as KeyboardInterrupt
        error = Error(
            headline + (f": {cause!r}" if cause else "") + newline + place, Status(status)
        )
        error.__cause__ = cause
        return error


def _empty(what: str, shape: Any, dtype: np.dtype[Any]) -> Array:
    try:
        return np.empty(shape, dtype)
    except (MemoryError, ValueError):
        size = math.prod(shape) * dtype.itemsize
        raise Error(
            f"{what} needs {size:,} bytes, more than there are", Status.RUNTIME_FAULT
        ) from None
