"""Sizes and axes that a model gives either as an attribute or as a tensor."""

from collections.abc import Sequence

from opweld.dtypes import DType, i64
from opweld.formats.common.specialiser import decided, decided_sizes
from opweld.ir import Size, Value, check, count_axis
from opweld.ir.sizes import product
from opweld.limits import MOST_UNROLLED
from opweld.opset import as_dtype, narrow, reshape, size_of
from opweld.opset.sources import known_sizes

# An attribute that a later version made an input reaches a translation under one name, either way.
Integers = Value | Sequence[Size]


def check_unrolled(count: int, pieces: str) -> None:
    """Refuse to unroll a node into more pieces than the limit allows."""
    check(count <= MOST_UNROLLED, f"{count:,} {pieces} are over the limit of {MOST_UNROLLED:,}")


def sizes_in(integers: Integers) -> list[Size]:
    """The elements as sizes. Any that shape folding did not work out are read at run time."""
    if not isinstance(integers, Value):
        return list(integers)
    check(integers.dtype.is_integer, f"expected integers, found {integers.type}")
    (count,) = decided_sizes([product(integers.shape)], "the rank of the result")
    check_unrolled(count, "sizes")
    if (known := known_sizes(integers)) is not None:
        return list(known.flat)
    flat = reshape(as_dtype(integers, i64), shape=(count,))
    return [
        size_of(reshape(narrow(flat, axis=0, start=i, count=1), shape=())) for i in range(count)
    ]


def size_in(integer: Value) -> Size:
    sizes = sizes_in(integer)
    check(len(sizes) == 1, f"expected one integer, found {integer.type}")
    return sizes[0]


def static(integers: Integers, what: str) -> tuple[int, ...]:
    """The elements as numbers. If they are not constant, the model is compiled for each call's."""
    if not isinstance(integers, Value):
        return decided_sizes(integers, what)
    check(integers.dtype.is_integer, f"expected integers, found {integers.type}")
    return tuple(decided(integers, what).ravel().tolist())


def static_axis(axis: Value | int, rank: int) -> int:
    axes = static(axis, "the axis") if isinstance(axis, Value) else [axis]
    check(len(axes) == 1, f"takes one axis, not {len(axes)}")
    return count_axis(axes[0], rank)


def scalar(x: Value, dtype: DType | None = None) -> Value:
    """Exporters often give one number the shape [1]."""
    return as_dtype(reshape(x, shape=()), dtype or x.dtype)
