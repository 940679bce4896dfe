"""The checks that a graph makes, and the numbers that it reads from tensors."""

from collections.abc import Sequence
from typing import Any

from opweld import opset
from opweld.dtypes import boolean, f64, i64, u8
from opweld.formats.aten.scalars import truth
from opweld.formats.aten.table import Out, Scalar, tensor, translates
from opweld.ir import Size, Value
from opweld.ir.sizes import least
from opweld.opset.assertions import ensure


def ensure_all(holds: Value, otherwise: str) -> None:
    every = opset.reduce_min(tensor(holds, u8), axes=tuple(range(holds.rank)))
    ensure(truth(every) - 1, otherwise)


@translates("_local_scalar_dense")
def item(out: Out, x: Value) -> Scalar:
    x = opset.reshape(x, shape=())
    if x.dtype.is_float:
        return tensor(x, f64)
    return truth(x) if x.dtype is boolean else opset.size_of(tensor(x, i64))


@translates("_assert_scalar", "_assert_async.msg")
def assertion(out: Out, holds: Scalar, message: str) -> None:
    ensure(truth(holds) - 1, message)


@translates("sym_constrain_range")
def constrain_range(
    out: Out, size: Size, *, min: int | None = None, max: int | None = None
) -> None:
    if min is not None:
        ensure(size - min, "{} is under the least value allowed, {}", size, min)
    if max is not None and max < 1 << 62:
        ensure(max - size, "{} is over the greatest value allowed, {}", size, max)


@translates("sym_constrain_range_for_size")
def constrain_size(out: Out, size: Size, *, min: int | None = None, max: int | None = None) -> None:
    constrain_range(out, size, min=min or 0, max=max)


@translates("_assert_tensor_metadata")
def metadata(out: Out, x: Value, size: Sequence[Size] | None = None, *_: Any, **__: Any) -> None:
    """Tracing has checked the rank, dtype, device and layout. No result depends on strides."""
    for actual, wanted in zip(x.shape, size or (), strict=False):
        margin = least(actual - wanted, wanted - actual)
        ensure(margin, "a tensor has size {} where the model asserts {}", actual, wanted)
