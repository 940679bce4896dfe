"""Element-wise operations on bits."""

import numpy as np

from opweld.dtypes import INTEGERS, STORED, DType
from opweld.ir import TensorType, Trait, Value, check, primitive
from opweld.opset.elementwise import ANY_ORDER, binary, common_dtype

bit_and = binary("bit_and", np.bitwise_and, INTEGERS, ANY_ORDER)
bit_or = binary("bit_or", np.bitwise_or, INTEGERS, ANY_ORDER)
bit_xor = binary("bit_xor", np.bitwise_xor, INTEGERS, ANY_ORDER)
# A count that is negative, or not below the width, shifts every bit out.
shift_left = binary("shift_left", np.left_shift, INTEGERS)
shift_right = binary("shift_right", np.right_shift, INTEGERS)


@primitive(lambda x, *, source, to: x.astype(source.numpy).view(to.numpy), Trait.ELEMENTWISE)
def reinterpret(x: Value, *, source: DType, to: DType) -> TensorType:
    """The same bits in another dtype. Kernels see `x` widened, so `source` names its dtype."""
    check(common_dtype(x, among=STORED) is source, f"the operand is {x.dtype}, not {source}")
    check(to in STORED and to.bytes == source.bytes, f"{source} and {to} differ in width")
    return TensorType(to, x.shape)


def bit_not(x: Value) -> Value:
    return bit_xor(x, -1 if x.dtype.kind == "int" else x.dtype.limits[1])


def bit_cast(x: Value, to: DType) -> Value:
    return x if x.dtype is to else reinterpret(x, source=x.dtype, to=to)
