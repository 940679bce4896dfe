"""Operations that address the same elements another way. They cost nothing until a copy."""

from collections.abc import Iterable, Sequence

import numpy as np

from opweld.dtypes import Array
from opweld.ir import Shape, Size, TensorType, Trait, Value, check, count_axis, primitive
from opweld.ir.requirements import require, require_broadcast, require_equal
from opweld.ir.sizes import at_most, greatest, least, product


def require_natural(shape: Shape) -> None:
    for size in shape:
        require(size, "the size {} is negative", size)


@primitive(lambda x, *, shape: x.reshape(shape), Trait.VIEW)
def reshape(x: Value, *, shape: Shape) -> TensorType:
    require_natural(shape)
    require_equal(product(x.shape), product(shape), "{} elements cannot fill a shape of {}")
    return TensorType(x.dtype, shape)


@primitive(lambda x, *, perm: x.transpose(perm), Trait.VIEW)
def transpose(x: Value, *, perm: tuple[int, ...]) -> TensorType:
    check(sorted(perm) == list(range(x.rank)), f"{list(perm)} does not permute {x.rank} axes")
    return TensorType(x.dtype, tuple(x.shape[axis] for axis in perm))


@primitive(lambda x, *, shape: np.broadcast_to(x, shape), Trait.VIEW)
def broadcast_to(x: Value, *, shape: Shape) -> TensorType:
    check(len(shape) >= x.rank, f"rank {x.rank} cannot broadcast to rank {len(shape)}")
    require_natural(shape)
    for size, target in zip(reversed(x.shape), reversed(shape), strict=False):
        require_broadcast(size, target)
    return TensorType(x.dtype, shape)


def _narrow(x: Array, *, axis: int, start: int, count: int, step: int) -> Array:
    return x.take(start + step * np.arange(count), axis)


@primitive(_narrow, Trait.VIEW)
def narrow(x: Value, *, axis: int, start: Size, count: Size, step: int = 1) -> TensorType:
    """`count` elements along an axis, from `start`, `step` apart."""
    check(step != 0, "the step is 0")
    require_natural((count,))
    size, end = x.shape[axis], start + (count - 1) * step
    low, high = (start, end) if step > 0 else (end, start)
    if not (at_most(0, low) and at_most(high + 1, size)):
        margin = greatest(-count, least(low, size - 1 - high))
        require(margin, "indices {} to {} are out of range for size {}", start, end, size)
    return TensorType(x.dtype, with_size(x.shape, axis, count))


@primitive(lambda x, *, axis, least, most: x, Trait.VIEW)
def bounded(x: Value, *, axis: int, least: int, most: int) -> TensorType:
    """The same tensor, which must have a size in this range on an axis. Stored models have it."""
    size = x.shape[axis]
    for margin in (size - least, most - size):
        require(margin, f"the size {{}} on axis {axis} is not from {least} to {most}", size)
    return x.type


@primitive(lambda x, *, margin, otherwise: x, Trait.VIEW)
def provided(x: Value, *, margin: Size, otherwise: str) -> TensorType:
    """The same tensor, unless `margin` is negative, which is an error with this message."""
    check(not set(otherwise) & set("{}"), "its message cannot hold braces")
    require(margin, otherwise)
    return x.type


@primitive(lambda x, *, order: x, Trait.INTERNAL)
def copy(x: Value, *, order: tuple[int, ...]) -> TensorType:
    """The same value in a dense buffer of its own, with its axes in `order`, outermost first."""
    check(sorted(order) == list(range(x.rank)), f"{list(order)} does not permute {x.rank} axes")
    return x.type


def undoing(order: Sequence[int]) -> tuple[int, ...]:
    """The permutation that puts axes in this order back."""
    return tuple(map(order.index, range(len(order))))


def with_size(shape: Shape, axis: int, size: Size) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def unsqueeze(x: Value, axes: Iterable[int]) -> Value:
    axes = list(axes)
    shape = list(x.shape)
    for axis in sorted(count_axis(axis, x.rank + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return reshape(x, shape=tuple(shape))


def squeeze(x: Value, axes: Iterable[int]) -> Value:
    dropped = {count_axis(axis, x.rank) for axis in axes}
    return reshape(x, shape=tuple(n for axis, n in enumerate(x.shape) if axis not in dropped))


def flattened(x: Value) -> Value:
    return reshape(x, shape=(product(x.shape),))


def as_matrix(x: Value, axis: int) -> Value:
    return reshape(x, shape=(product(x.shape[:axis]), product(x.shape[axis:])))


def moved_axis(x: Value, source: int, destination: int) -> Value:
    order = list(range(x.rank))
    order.insert(count_axis(destination, x.rank), order.pop(count_axis(source, x.rank)))
    return x if order == sorted(order) else transpose(x, perm=tuple(order))


def flipped(x: Value, axis: int) -> Value:
    size = x.shape[count_axis(axis, x.rank)]
    return narrow(x, axis=axis, start=size - 1, count=size, step=-1)


def pick(x: Value, axis: int, index: Size) -> Value:
    """One slice, without its axis."""
    return squeeze(narrow(x, axis=axis, start=index, count=1), [axis])


def chunks(x: Value, axis: int, counts: Iterable[Size]) -> list[Value]:
    """Consecutive slices from the start of an axis."""
    counts = list(counts)
    return [narrow(x, axis=axis, start=sum(counts[:i]), count=n) for i, n in enumerate(counts)]


def split_into(x: Value, axis: int, counts: Sequence[Size]) -> list[Value]:
    """`chunks` that must add up to the whole axis."""
    whole = reshape(x, shape=with_size(x.shape, count_axis(axis, x.rank), sum(counts)))
    return chunks(whole, axis, counts)


def swap_axes(x: Value, first: int, second: int) -> Value:
    perm = list(range(x.rank))
    perm[first], perm[second] = perm[second], perm[first]
    return transpose(x, perm=tuple(perm))


def swap_last(x: Value) -> Value:
    """The transpose of each matrix in a batch."""
    check(x.rank >= 2, f"a tensor of rank {x.rank} is not a matrix")
    return swap_axes(x, -2, -1)
