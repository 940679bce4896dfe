"""ONNX's tensors and types, with data that lies in other files."""

import contextlib
import math
from pathlib import Path

import numpy as np
import onnx

from opweld.dtypes import STORED, Array, DType
from opweld.errors import Error, Unsupported
from opweld.formats.files import data_file
from opweld.ir import Invalid, check
from opweld.ir.requirements import check_limits
from opweld.limits import most_folded_bytes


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
    """External data lies beside the `model`'s file. A model that was given as bytes has none."""

    def __init__(self, model: Path | bytes | None) -> None:
        self.model, self._files = model, dict[str, Path]()
        self._dense_bytes = self._sparse_bytes = 0

    def read(self, tensor: onnx.TensorProto | onnx.SparseTensorProto) -> Array:
        is_sparse = isinstance(tensor, onnx.SparseTensorProto)
        what = f'tensor "{tensor.values.name if is_sparse else tensor.name}"'
        try:
            if min(tensor.dims, default=0) < 0:
                raise Invalid("a size is negative")
            check_limits(tuple(tensor.dims))
            return self._dense(tensor) if is_sparse else self._stored(tensor)
        except (Invalid, ValueError) as error:
            raise Error(f"{what} is damaged: {error}") from None

    def located(self, name: str) -> Path:
        if not isinstance(self.model, Path):
            raise Error(
                f'the model keeps data in "{name}", so it must be loaded from its path, not bytes'
            )
        try:
            if name not in self._files:
                self._files[name] = data_file(self.model, name)
        except OSError as error:
            raise _unreadable(name, error) from None
        return self._files[name]

    def _stored(self, tensor: onnx.TensorProto) -> Array:
        dtype = dtype_of(tensor.data_type)
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            return self._external(tensor, dtype)
        held = len(tensor.raw_data or tensor.int32_data) if dtype.bits < 8 else math.inf
        if held < _byte_count(tensor, dtype):  # unpacking would allocate first, and pad with zeros
            raise Invalid("it has too little data for its shape")
        return onnx.numpy_helper.to_array(tensor)

    def _dense(self, sparse: onnx.SparseTensorProto) -> Array:
        values, indices = self.read(sparse.values), self.read(sparse.indices)
        self._sparse_bytes += values.nbytes + indices.nbytes
        self._dense_bytes += math.prod(sparse.dims) * values.itemsize
        if self._dense_bytes > (most := most_folded_bytes(self._sparse_bytes)):
            raise Error(f"the sparse tensors would take over {most:,} bytes when they are dense")
        shape = tuple(sparse.dims)
        check(indices.dtype.kind == "i" and indices.ndim in (1, 2), "its indices are not a table")
        places = indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), shape)
        check(((places >= 0) & (places < math.prod(shape))).all(), "an index is out of range")
        dense = np.zeros(shape, values.dtype)
        dense.reshape(-1)[places] = values
        return dense

    def _external(self, tensor: onnx.TensorProto, dtype: DType) -> Array:
        fields = external_fields(tensor)
        name, size = fields.get("location", ""), _byte_count(tensor, dtype)
        path, offset = self.located(name), int(fields.get("offset", 0))
        check(offset >= 0, "the offset of its data is negative")
        check(
            int(fields.get("length") or 0) in (0, size), f"its shape needs {size:,} bytes of data"
        )
        try:
            if path.stat().st_size < offset + size:
                raise Error(
                    f'the data of tensor "{tensor.name}" is in "{name}", which is too short to'
                    " hold it"
                )
            data = np.fromfile(path, np.uint8, size, offset=offset)
        except OSError as error:
            raise _unreadable(name, error) from None
        if dtype.bits < 8:  # several to a byte
            inline = onnx.TensorProto(
                dims=tensor.dims, data_type=tensor.data_type, raw_data=data.tobytes()
            )
            return onnx.numpy_helper.to_array(inline)
        return data.view(dtype.numpy).reshape(tuple(tensor.dims))


def _byte_count(tensor: onnx.TensorProto, dtype: DType) -> int:
    return -(-math.prod(tensor.dims) * dtype.bits // 8)


def _unreadable(name: str, error: OSError) -> Error:
    return Error(
        f'the model\'s external data is in "{name}", which cannot be read: {error.strerror}'
    )
