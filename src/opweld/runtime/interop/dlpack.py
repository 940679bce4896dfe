"""DLPack tensors as NumPy arrays and back. NumPy does the work, but knows no bfloat16."""

import ctypes
import sys
from typing import Any

import numpy as np

from opweld.dtypes import Array, bf16

_UINT, _BFLOAT = 1, 4
# For each capsule name, the byte offset of the dtype code.
_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Recoded:
    """Exports a tensor with one dtype code in place of another."""

    def __init__(self, tensor: Any, old: int, new: int) -> None:
        self._tensor, self._old, self._new, self.changed = tensor, old, new, False

    def __dlpack_device__(self) -> Any:
        return self._tensor.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._tensor.__dlpack__(**options)
        name = _capsule_name(capsule)
        code = ctypes.c_uint8.from_address(_capsule_pointer(capsule, name) + _CODE_OFFSETS[name])
        if code.value == self._old:
            code.value, self.changed = self._new, True
        return capsule


def to_array(tensor: Any) -> Array:
    source: Any = _Recoded(tensor, _BFLOAT, _UINT)
    array = np.from_dlpack(source)
    return array.view(bf16.numpy) if source.changed else array


def like(array: Array, model: Any) -> Any:
    """As a tensor of `model`'s library, if that can make one."""
    if hasattr(model, "__array_namespace__"):
        library = model.__array_namespace__()
    else:
        library = sys.modules.get(type(model).__module__.partition(".")[0])
    if not hasattr(library, "from_dlpack"):
        return array
    halves = array.dtype.name == bf16.full_name
    return library.from_dlpack(_Recoded(array.view(np.uint16), _UINT, _BFLOAT) if halves else array)
