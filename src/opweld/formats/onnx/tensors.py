"""ONNX's tensors and types, with data that lies in other files."""

import contextlib
import math
from pathlib import Path

import numpy as np
import onnx

from opweld.dtypes import REAL, Array, DType
from opweld.errors import Error, Unsupported
from opweld.formats.files import beside
from opweld.ir import Size, Symbol, TensorType


def dtype_of(element_type: int) -> DType:
    with contextlib.suppress(KeyError, Unsupported):
        if (dtype := DType.of(onnx.helper.tensor_dtype_to_np_dtype(element_type))) in REAL:
            return dtype
    known = element_type in onnx.TensorProto.DataType.values()
    name = onnx.TensorProto.DataType.Name(element_type) if known else element_type
    raise Unsupported(f"the element type {name} is not supported")


def input_type(info: onnx.ValueInfoProto) -> TensorType:
    """Sizes with one name are one symbol. Those with none, -1 or "?" are each their own."""
    declared = info.type.tensor_type
    if not info.type.HasField("tensor_type"):
        raise Unsupported(f'input "{info.name}" is not a tensor')
    if not declared.HasField("shape"):
        raise Unsupported(f'input "{info.name}" has no declared rank')
    shape: list[Size] = []
    for axis, dim in enumerate(declared.shape.dim):
        hint = 64 if axis else 2  # a batch is usually small
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            shape.append(dim.dim_value)
        elif dim.dim_param in ("", "?", "-1"):
            shape.append(Symbol.fresh(f"{info.name}_{axis}", hint=hint))
        else:
            shape.append(Symbol(dim.dim_param, hint=hint))
    try:
        return TensorType(dtype_of(declared.elem_type), tuple(shape))
    except Unsupported as error:
        raise Unsupported(f'input "{info.name}": {error}') from None


class TensorReader:
    """Reads tensors, and keeps the names of the external files that it needed."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self.files: dict[str, None] = {}

    def read(self, tensor: onnx.TensorProto) -> Array:
        dtype = dtype_of(tensor.data_type)
        try:
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                return self._external(tensor, dtype)
            return onnx.numpy_helper.to_array(tensor)
        except ValueError as error:
            raise Error(f'tensor "{tensor.name}" is damaged: {error}') from None

    def _external(self, tensor: onnx.TensorProto, dtype: DType) -> Array:
        fields = {entry.key: entry.value for entry in tensor.external_data}
        name, count = fields.get("location", ""), math.prod(tensor.dims)
        what = f'the data of tensor "{tensor.name}" is in "{name}"'
        if self.folder is None:
            raise Error(f"{what}, so the model must be loaded from its path, not from bytes")
        path, offset = beside(self.folder, name), int(fields.get("offset", 0))
        try:
            if path.stat().st_size < offset + count * dtype.bytes:
                raise Error(f"{what}, which is too short to hold it")
            data = np.fromfile(path, np.uint8, count * dtype.bytes, offset=offset)
        except OSError as error:
            raise Error(f"{what}, which cannot be read: {error.strerror}") from None
        self.files[name] = None
        return data.view(dtype.numpy).reshape(tuple(tensor.dims))
