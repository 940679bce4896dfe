"""Operations that are defined by each element's coordinates."""

from collections.abc import Callable, Sequence

from opweld.dtypes import i64
from opweld.ir import Shape, Size, Value, check, composite
from opweld.ir.sizes import product
from opweld.opset.division import floor_divide
from opweld.opset.elementwise import clipped, equal, less_equal, maximum, where
from opweld.opset.geometry import reach_of
from opweld.opset.indexing import checked_index, filled, gather, positions, scatter
from opweld.opset.sources import literal, tensor_of
from opweld.opset.views import as_matrix, broadcast_to, pick, provided, reshape, unsqueeze


def _by_axis(x: Value, indices: Value, batch_axes: int) -> list[Value]:
    """From tuples of indices, those for each leading axis of `x`."""
    points, depth = indices.shape[:-1], indices.shape[-1]
    check(isinstance(depth, int), f"cannot index {depth} axes")
    assert isinstance(depth, int)
    indexed = batch_axes + depth
    check(indexed <= x.rank, f"{indexed} axes are indexed in a tensor of rank {x.rank}")
    along = [positions(points, axis) for axis in range(batch_axes)]
    return along + [pick(indices, -1, i) for i in range(depth)]


def flat_index(indices: Sequence[Value], shape: Shape) -> Value:
    """The place in a flattened tensor, from an index for each axis. Each is checked."""
    flat = literal(0, i64)
    for axis, (index, size) in enumerate(zip(indices, shape, strict=True)):
        place = checked_index(index, size=size)
        flat = flat * tensor_of(size) + place if axis else place
    return flat


@composite
def gather_slices(x: Value, *indices: Value) -> Value:
    """NumPy's `x[i, j, ...]`, with indices for the leading axes, which broadcast together."""
    check(0 < len(indices) <= x.rank, f"cannot index {len(indices)} axes of {x.rank}")
    row = flat_index(indices, x.shape[: len(indices)])
    slices = gather(as_matrix(x, len(indices)), row, axis=0)
    return reshape(slices, shape=(*row.shape, *x.shape[len(indices) :]))


def gather_nd(x: Value, indices: Value, batch_axes: int = 0) -> Value:
    """The slice at each tuple of indices. Tuples lie along a last axis, whose size is static."""
    along = _by_axis(x, indices, batch_axes)
    slices = gather_slices(x, *along) if along else x
    return broadcast_to(slices, shape=(*indices.shape[:-1], *x.shape[len(along) :]))


def scatter_nd(
    x: Value, indices: Value, updates: Value, scattered: Callable[..., Value] = scatter
) -> Value:
    """Writes where `gather_nd` would read, with a function that is called like `scatter`."""
    along = _by_axis(x, indices, 0)
    row = broadcast_to(flat_index(along, x.shape[: len(along)]), shape=indices.shape[:-1])
    matrix = as_matrix(x, len(along))
    rows = reshape(row, shape=(product(row.shape), 1))
    updates = reshape(updates, shape=(rows.shape[0], matrix.shape[1]))
    return reshape(scattered(matrix, rows, updates, axis=0), shape=x.shape)


def scatter_mean(
    x: Value, indices: Value, updates: Value, axis: int, *, counts_x: bool = True
) -> Value:
    """Integers round down. Without `counts_x`, `x` must be 0 wherever there is an update."""
    own, ones = filled(x.shape, counts_x, x.dtype), filled(updates.shape, 1, x.dtype)
    total = scatter(x, indices, updates, axis=axis, combine="add")
    count = maximum(scatter(own, indices, ones, axis=axis, combine="add"), 1)
    return total / count if x.dtype.is_float else floor_divide(total, count)


def one_hot(indices: Value, count: Size, axis: int = -1) -> Value:
    """Booleans, with a new axis of `count`. An index that is out of range marks nothing."""
    index = unsqueeze(indices, [axis])
    return equal(index, positions((count,) * index.rank, axis))


def diagonal_columns(shape: Shape, diagonal: Value) -> Value:
    """For each row of a matrix, the column of the diagonal this far above the main one."""
    return positions(shape, -2) + clipped(diagonal, tensor_of(-shape[-2]), tensor_of(shape[-1]))


def triangle(x: Value, diagonal: Value, *, upper: bool) -> Value:
    """Zeros on the other side of a diagonal."""
    column, edge = positions(x.shape, -1), diagonal_columns(x.shape, diagonal)
    kept = less_equal(edge, column) if upper else less_equal(column, edge)
    return where(kept, x, literal(0, x.dtype))


def frames(x: Value, axis: int, length: Size, step: Size) -> Value:
    """An axis as two: the frames that start `step` apart, and the elements of each."""
    grid = ((x.shape[axis] - length) // step + 1, length)
    return gather(x, positions(grid, 0) * tensor_of(step) + positions(grid, 1), axis=axis)


@composite
def overlap_add(
    blocks: Value, *, space: Shape, strides: tuple[int, ...], dilations: tuple[int, ...]
) -> Value:
    """Sums [batch, channels, *window, *positions] into the image that such windows slide over."""
    axes, (lead, grid) = len(space), (blocks.shape[:2], blocks.shape[2:])
    check(len(grid) == 2 * len(strides) == 2 * len(dilations) == 2 * axes > 0, "the ranks differ")
    check(min(*strides, *dilations) > 0, "strides and dilations must be positive")
    place = literal(0, i64)
    for i, (size, stride, gap) in enumerate(zip(space, strides, dilations, strict=True)):
        span = (grid[axes + i] - 1) * stride + reach_of(grid[i], gap)
        blocks = provided(blocks, margin=size - span, otherwise="the blocks overhang the image")
        place = (
            place * tensor_of(size) + positions(grid, i) * gap + positions(grid, axes + i) * stride
        )
    image = scatter(
        filled((*lead, product(space)), 0, blocks.dtype),
        reshape(place, shape=(1, 1, product(grid))),
        reshape(blocks, shape=(*lead, product(grid))),
        axis=2,
        combine="add",
    )
    return reshape(image, shape=(*lead, *space))
