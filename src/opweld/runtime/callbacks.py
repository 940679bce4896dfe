"""Running a user's Python function for a compiled program."""

import ctypes
from typing import Any

import numpy as np

from opweld.dtypes import Array, DType
from opweld.runtime.interop.tensors import array_over

_failures: dict[int, BaseException] = {}  # by the address of the call's frame


def _tensors(words: Any) -> list[Array]:
    """Arrays over native memory, from a count and then records like a frame's inputs."""
    tensors, at = [], 1
    for _ in range(words[0]):
        address, code, rank = words[at : at + 3]
        sizes, at = tuple(words[at + 3 : at + 3 + 2 * rank]), at + 3 + 2 * rank
        dtype = next(dtype for dtype in DType if dtype.code == code)
        tensors.append(array_over(address, dtype, sizes[:rank], sizes[rank:]))
    return tensors


def _call(function: Any, words: Any, frame: int) -> None:
    """It zeroes the count of tensors to say that it succeeded."""
    try:
        *operands, out = _tensors(words)
        # Copies, because the function may keep or change them, and the workspace is reused.
        result = np.asarray(function.call(*(operand.copy() for operand in operands)))
        if result.shape != out.shape:
            raise ValueError(f"it returned the shape {result.shape}, not {out.shape}")
        np.copyto(out, result, casting="same_kind")
        words[0] = 0
    except BaseException as error:  # nothing may unwind through native frames
        _failures[frame] = error


_WORDS = ctypes.POINTER(ctypes.c_int64)
_trampoline = ctypes.CFUNCTYPE(None, ctypes.py_object, _WORDS, ctypes.c_void_p)(_call)
TRAMPOLINE = ctypes.cast(_trampoline, ctypes.c_void_p).value or 0


def take_failure(frame: int) -> BaseException | None:
    """What a function raised in the run of this frame, if anything."""
    return _failures.pop(frame, None)
