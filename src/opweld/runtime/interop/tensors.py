"""Callers' tensors: NumPy arrays, PyTorch tensors, and any others that speak DLPack."""

import ctypes
import math
import sys
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from opweld.dtypes import Array, DType
from opweld.errors import Error, Status, Unsupported
from opweld.runtime import abi
from opweld.runtime.interop import dlpack

_word_at = ctypes.c_size_t.from_address
_DATA_FIELD = object.__basicsize__  # NumPy's C interface has it first after Python's header
_LEAST_ALIGNED = 1 << 17  # bytes; aligning takes half a microsecond


def address_of(array: Array) -> int:
    return _word_at(id(array) + _DATA_FIELD).value  # a tenth of the time of `array.ctypes.data`


def is_torch(tensor: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(tensor, torch.Tensor)


class _Memory:
    def __init__(self, interface: dict[str, Any], owner: object) -> None:
        self.__array_interface__, self._owner = interface | {"version": 3}, owner


def array_over(
    address: int, dtype: DType, shape: Sequence[int], strides: Sequence[int], owner: object = None
) -> Array:
    """`strides` are in bytes."""
    if not math.prod(shape):
        return np.empty(shape, dtype.numpy)
    layout = {"shape": tuple(shape), "strides": tuple(strides), "typestr": f"|V{dtype.bytes}"}
    return np.asarray(_Memory(layout | {"data": (address, False)}, owner)).view(dtype.numpy)


def as_array(tensor: Any, name: str) -> Array:
    """An array over the same memory. PyTorch's lazy negation and conjugation are not applied."""
    if isinstance(tensor, np.ma.MaskedArray):
        raise Error(f"{name} is a masked array, whose mask would be ignored")
    if isinstance(tensor, np.ndarray | np.generic):
        return np.asarray(tensor)
    if tensor is None:
        raise Error(f"{name} is missing", Status.MISSING_ARGUMENT)
    if not hasattr(tensor, "__dlpack__"):
        raise Error(f"{name} must be a tensor, not a {type(tensor).__name__}")
    if (in_torch := is_torch(tensor)) and not tensor.is_cpu:
        raise Unsupported(f"{name} is on the device {tensor.device}, not the CPU")
    try:
        return torch_outline(tensor, name) if in_torch else dlpack.to_array(tensor)
    except (BufferError, RuntimeError, TypeError) as error:
        raise Error(f"{name} cannot be read in place: {error}") from None


def torch_outline(tensor: Any, name: str) -> Array:
    """An array at the tensor's address, whose elements can be read only if that is on the CPU."""
    dtype, address = DType.named(str(tensor.dtype).removeprefix("torch.")), tensor.data_ptr()
    if not address and tensor.numel():
        raise Error(f"{name} has no memory")
    strides = [stride * dtype.bytes for stride in tensor.stride()]
    return array_over(address, dtype, tensor.shape, strides, tensor.untyped_storage())


class Pin:
    """Holds a PyTorch tensor's memory, and notices if the tensor is given other memory."""

    def __init__(self, tensor: Any, *, written: bool = False) -> None:
        self._tensor, self._storage, self._place = tensor, tensor.untyped_storage(), _place(tensor)
        self._counts_writes = written and not tensor.is_inference()

    def before_run(self) -> None:
        if _place(self._tensor) != self._place:
            raise Error("a tensor has moved or changed its shape since the plan; rebind it")
        if self._counts_writes:  # so that autograd detects the write to a tensor it has saved
            sys.modules["torch"].autograd.graph.increment_version(self._tensor)


def _place(tensor: Any) -> object:
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def empty(what: str, shape: Any, dtype: np.dtype[Any]) -> Array:
    """A large array starts on a cache line, or else each wide store would touch two."""
    size = math.prod(shape) * dtype.itemsize
    try:
        if size < _LEAST_ALIGNED:
            return np.empty(shape, dtype)
        block = np.empty(size + abi.ALIGNMENT, np.uint8)
    except (MemoryError, ValueError):
        raise too_large(what, size) from None
    return np.ndarray(shape, dtype, block, -address_of(block) % abi.ALIGNMENT)


def too_large(what: str, size: int) -> Error:
    return Error(f"{what} needs {size:,} bytes, more than there are", Status.RUNTIME_FAULT)


@lru_cache(4096)
def measure(sizes: Sequence[int], strides: Sequence[int], itemsize: int) -> tuple[int, bool]:
    """The bytes that a tensor spans, and whether two of its elements may be the same one."""
    if 0 in sizes:
        return 0, False
    length, may_repeat = 1, False
    for stride, size in sorted(zip(map(abs, strides), sizes, strict=True)):
        may_repeat |= size > 1 and stride < length
        length += (size - 1) * stride
    return length * itemsize, may_repeat


def overlap(a: Array, b: Array) -> bool:
    """Whether they share an element, or it would take long to rule that out."""
    try:
        return np.shares_memory(a, b, max_work=10_000)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
