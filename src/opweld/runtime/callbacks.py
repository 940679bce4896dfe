"""Running a user's Python function for a compiled program."""

import ctypes
import threading
from typing import Any

import numpy as np

from opweld.dtypes import Array, DType

_failure = threading.local()


class _Memory:
    def __init__(self, interface: dict[str, Any]) -> None:
        self.__array_interface__ = interface | {"version": 3}


def _tensors(words: Any) -> list[Array]:
    """Arrays over native memory, from a count and then a record for each, as a frame's inputs."""
    tensors, at = [], 1
    for _ in range(words[0]):
        address, code, rank = words[at : at + 3]
        sizes, at = tuple(words[at + 3 : at + 3 + 2 * rank]), at + 3 + 2 * rank
        dtype = next(dtype for dtype in DType if dtype.code == code)
        layout = {"shape": sizes[:rank], "strides": sizes[rank:], "typestr": f"|V{dtype.bytes}"}
        tensors.append(np.asarray(_Memory(layout | {"data": (address, False)})).view(dtype.numpy))
    return tensors


def _call(function: Any, words: Any) -> int:
    try:
        *operands, out = _tensors(words)
        # Copies, because the function may keep or change them, and the workspace is reused.
        result = np.asarray(function.call(*(operand.copy() for operand in operands)))
        if result.shape != out.shape:
            raise ValueError(f"it returned the shape {result.shape}, not {out.shape}")
        np.copyto(out, result, casting="same_kind")
    except BaseException as error:  # nothing may unwind through native frames
        _failure.error = error
        return 1
    return 0


_trampoline = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.py_object, ctypes.POINTER(ctypes.c_int64))(
    _call
)
TRAMPOLINE = ctypes.cast(_trampoline, ctypes.c_void_p).value or 0


def take_failure() -> BaseException | None:
    """What the last function that this thread called raised, if anything."""
    error: BaseException | None = vars(_failure).pop("error", None)
    return error
