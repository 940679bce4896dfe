"""OrtValue: here, a NumPy array under another name."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from opweld.dtypes import Array, DType
from opweld.ort.exceptions import InvalidArgument
from opweld.runtime.interop.tensors import address_of, as_array

_ONNX_NAMES = {
    "float32": "float",
    "float64": "double",
    "float8_e8m0fnu": "float8e8m0",
    "float4_e2m1fn": "float4e2m1",
}


def type_name(dtype: str) -> str:
    return f"tensor({_ONNX_NAMES.get(dtype, dtype.replace('_', ''))})"


def numpy_type(element_type: Any) -> np.dtype[Any]:
    """The NumPy dtype for a NumPy type, or for ONNX's number of a type."""
    if not isinstance(element_type, int):
        return DType.of(np.dtype(element_type)).numpy
    from opweld.formats.onnx.tensors import dtype_of

    return dtype_of(element_type).numpy


def check_device(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise InvalidArgument(f"opweld has no device {device_type!r}; it runs models on the CPU")


class OrtDevice:
    """The CPU, which is the only one."""

    @classmethod
    def make(cls, ort_device_name: str, device_id: int = 0, vendor_id: int = -1) -> OrtDevice:
        check_device(ort_device_name)
        return cls()

    def device_id(self) -> int:
        return 0

    def device_type(self) -> int:
        return 0  # onnxruntime's number for the CPU

    def device_vendor_id(self) -> int:
        return 0


class OrtValue:
    def __init__(self, content: Any) -> None:
        """Use one of the class methods. An output may also hold a list of arrays, or None."""
        self._content = content

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """It shares the array's memory, if that is contiguous."""
        check_device(device_type)
        return cls(np.require(numpy_obj, requirements="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, onnx_element_type: int) -> OrtValue:
        return cls(np.require(data, requirements="C").view(numpy_type(onnx_element_type)))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        check_device(device_type)
        return cls(np.zeros(shape, numpy_type(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any) -> OrtValue:
        return cls(as_array(data, "the tensor"))

    def numpy(self) -> Array:
        if not isinstance(self._content, np.ndarray):
            raise InvalidArgument("this OrtValue does not hold a tensor")
        return self._content

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.numpy().__dlpack_device__()

    def update_inplace(self, data: Array | OrtValue) -> None:
        old, new = self.numpy(), np.asarray(data)
        if (old.dtype, old.size) != (new.dtype, new.size):
            raise InvalidArgument(
                f"{new.dtype}{list(new.shape)} cannot fill {old.dtype}{list(old.shape)}"
            )
        old[...] = new.reshape(old.shape)

    def data_ptr(self) -> int:
        return address_of(self.numpy())

    def device_name(self) -> str:
        return "cpu"

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def data_type(self) -> str:
        return type_name(self.numpy().dtype.name)

    def element_type(self) -> int:
        from onnx.helper import np_dtype_to_tensor_dtype

        return np_dtype_to_tensor_dtype(self.numpy().dtype)

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def has_value(self) -> bool:
        return self._content is not None

    def is_tensor(self) -> bool:
        return isinstance(self._content, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._content, list)

    def is_sparse_tensor(self) -> bool:
        return False
