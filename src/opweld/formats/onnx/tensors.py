"""ONNX's tensors and types, with data that lies in other files."""

import contextlib
import math
from pathlib import Path

import numpy as np
import onnx

from opweld.dtypes import STORED, Array, DType
from opweld.errors import Error, Unsupported
from opweld.formats.files import beside


def dtype_of(element_type: int) -> DType:
    with contextlib.suppress(KeyError, Unsupported):
        if (dtype := DType.of(onnx.helper.tensor_dtype_to_np_dtype(element_type))) in STORED:
            return dtype
    known = element_type in onnx.TensorProto.DataType.values()
    name = onnx.TensorProto.DataType.Name(element_type) if known else element_type
    raise Unsupported(f"the element type {name} is not supported")


def external_fields(tensor: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


class TensorReader:
    """`folder` holds the external data. A model that was given as bytes has none."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder

    def read(self, tensor: onnx.TensorProto | onnx.SparseTensorProto) -> Array:
        if isinstance(tensor, onnx.SparseTensorProto):
            return self._dense(tensor)
        dtype = dtype_of(tensor.data_type)
        try:
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                return self._external(tensor, dtype)
            return onnx.numpy_helper.to_array(tensor)
        except ValueError as error:
            raise Error(f'tensor "{tensor.name}" is damaged: {error}') from None

    def _dense(self, sparse: onnx.SparseTensorProto) -> Array:
        values, indices = self.read(sparse.values), self.read(sparse.indices)
        try:
            dense = np.zeros(tuple(sparse.dims), values.dtype)
            places = (
                indices
                if indices.ndim == 1
                else np.ravel_multi_index(tuple(indices.T), dense.shape)
            )
            dense.reshape(-1)[places] = values
        except (ValueError, IndexError, TypeError) as error:
            raise Error(f'tensor "{sparse.values.name}" is damaged: {error}') from None
        return dense

    def _external(self, tensor: onnx.TensorProto, dtype: DType) -> Array:
        fields = external_fields(tensor)
        name, size = fields.get("location", ""), -(-math.prod(tensor.dims) * dtype.bits // 8)
        what = f'the data of tensor "{tensor.name}" is in "{name}"'
        if self.folder is None:
            raise Error(f"{what}, so the model must be loaded from its path, not from bytes")
        path, offset = beside(self.folder, name), int(fields.get("offset", 0))
        try:
            if path.stat().st_size < offset + size:
                raise Error(f"{what}, which is too short to hold it")
            data = np.fromfile(path, np.uint8, size, offset=offset)
        except OSError as error:
            raise Error(f"{what}, which cannot be read: {error.strerror}") from None
        if dtype.bits < 8:  # several to a byte
            inline = onnx.TensorProto(
                dims=tensor.dims, data_type=tensor.data_type, raw_data=data.tobytes()
            )
            return onnx.numpy_helper.to_array(inline)
        return data.view(dtype.numpy).reshape(tuple(tensor.dims))
