"""Reading callers' tensors quickly, and making results of the same kind."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from opweld.dtypes import Array, DType
from opweld.errors import Error, Unsupported
from opweld.ops.arrange.interpreter import Strided
from opweld.ops.arrange.roles import Ints
from opweld.opset.views import undoing
from opweld.runtime.interop import tensors
from opweld.runtime.interop.tensors import address_of
from opweld.store.kernel_pack import Twist

# The object that owns a tensor's memory, its address, and a key for looking up cached plans.
Located = tuple[Any, int, Hashable]
_TORCH_TYPES: set[type] = set()
# Whether PyTorch's CPU tensors stand in for CUDA ones, to try the kernels in Triton's interpreter.
SIMULATES_CUDA = os.environ.get("OPWELD_SIMULATE_CUDA") == "1"
SIMULATED = "cuda:simulated"


def locate(x: Any, name: str) -> Located:
    """Runs on every call, so it leaves the checks to `describe`."""
    if type(x) is not np.ndarray:
        if type(x) in _TORCH_TYPES:
            try:
                address, threads = x.data_ptr(), sys.modules["torch"].get_num_threads
                placement = x.is_cpu or x.device, address > 0 and address % 16 + 1  # its alignment
                return (
                    x,
                    address,
                    (x.dtype, x.shape, x.stride(), x.is_neg(), x.is_conj(), placement, threads()),
                )
            except RuntimeError as error:
                raise Error(f"{name} cannot be read in place: {error}") from None
        if isinstance(x, int | float):
            return x, 0, "number"
        if tensors.is_torch(x):
            _TORCH_TYPES.add(type(x))
            return locate(x, name)
        x = tensors.as_array(x, name)
    return x, address_of(x), (x.dtype, x.shape, x.strides, x.flags.aligned)


class Description(NamedTuple):
    dtype: DType
    strided: Strided
    twist: Twist = Twist()
    device: str = "cpu"  # or such as "cuda:0"

    def __str__(self) -> str:
        return f"{self.dtype.full_name}{list(self.strided.shape)}"

    @property
    def span(self) -> tuple[int, int]:
        """The range of bytes that it may touch, relative to its address."""
        shape, strides = self.strided
        if 0 in shape:
            return 0, 0
        reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
        low, high = sum(min(r, 0) for r in reaches), sum(max(r, 0) for r in reaches) + 1
        return low * self.dtype.bytes, high * self.dtype.bytes

    def outline(self, address: int) -> Array:
        """An array for overlap checks only. Do not read it: its memory may be on a GPU."""
        shape, strides = self.strided
        in_bytes = [stride * self.dtype.bytes for stride in strides]
        return tensors.array_over(address, self.dtype, shape, in_bytes)

    @property
    def repeats_elements(self) -> bool:
        """Whether two indices may refer to the same element."""
        return tensors.measure(*self.strided, self.dtype.bytes)[1]


def device_of(x: Any) -> str:
    if not tensors.is_torch(x):
        return "cpu"
    return SIMULATED if SIMULATES_CUDA and x.is_cpu else str(x.device)


def describe(holder: Any, name: str) -> Description:
    """Strides that are never used become 0, so that equivalent tensors compare equal."""
    device = device_of(holder)
    try:
        is_cuda = device.startswith("cuda")
        array = (tensors.torch_outline if is_cuda else tensors.as_array)(holder, name)
        dtype = DType.of(array.dtype)
    except Unsupported as error:
        raise Unsupported(f"{name}: {error}") from None
    if not array.dtype.isnative:
        raise Error(f"{name} has the other byte order; convert it with astype")
    moving = zip(array.shape, array.strides, strict=True)
    strides = [stride if size > 1 and array.size else 0 for size, stride in moving]
    if not array.flags.aligned or any(stride % dtype.bytes for stride in strides):
        raise Error(f"{name} is not aligned to its elements of {dtype.bytes} bytes; copy it")
    twist = Twist(holder.is_neg(), holder.is_conj()) if tensors.is_torch(holder) else Twist()
    strided = Strided(array.shape, tuple(stride // dtype.bytes for stride in strides))
    return Description(dtype, strided, twist, device)


def scalar(number: float, dtype: DType, name: str) -> Located:
    try:
        with np.errstate(all="ignore"):
            array = np.array(number, dtype.numpy)
        is_rounded = (array == 0, np.isinf(array)) == (number == 0, math.isinf(number))
        if is_rounded if dtype.is_float or dtype.is_complex else array == number:
            return array, address_of(array), "number"
    except (OverflowError, ValueError):
        pass
    raise Error(f"{name} is {number}, which {dtype.full_name} cannot hold")


def result_allocator(
    result: Description, order: Ints, *, torch: bool
) -> Callable[[], tuple[Any, int]]:
    """A function that allocates a result, and returns it with its address."""
    dtype, (shape, _) = result.dtype, result.strided
    stored, back = [shape[axis] for axis in order], undoing(order)
    is_plain = back == tuple(range(len(back)))

    def new_array() -> tuple[Any, int]:
        array = tensors.empty("the result", stored, dtype.numpy)
        return array if is_plain else array.transpose(back), address_of(array)

    def new_tensor() -> tuple[Any, int]:
        try:
            tensor = template.new_empty(stored)
        except RuntimeError:
            raise tensors.too_large("the result", math.prod(shape) * dtype.bytes) from None
        return tensor if is_plain else tensor.permute(back), tensor.data_ptr()

    if not torch:
        return new_array
    library = sys.modules["torch"]
    device = "cpu" if result.device == SIMULATED else result.device
    template = library.empty(0, dtype=getattr(library, dtype.full_name), device=device)
    return new_tensor
