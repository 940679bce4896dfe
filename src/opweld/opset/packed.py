"""Products whose weights are arranged the way that their kernels read them."""

from opweld.dtypes import i16, i32
from opweld.ir import Invalid, Shape, Size, Trait, Value, check
from opweld.ir.composite import composite_with
from opweld.ir.sizes import ceil_div, product
from opweld.opset.elementwise import as_dtype
from opweld.opset.indexing import pad, stack
from opweld.opset.layers import matmul
from opweld.opset.quantised import integer_conv, integer_matmul
from opweld.opset.rare import bit_and, shift_left, shift_right
from opweld.opset.sources import literal
from opweld.opset.views import moved_axis, narrow, reshape, swap_last, transpose, with_size
from opweld.opset.windows import Ints, conv


def _swap_panels_and_depth(x: Value) -> Value:
    return transpose(x, perm=(*range(x.rank - 3), x.rank - 2, x.rank - 3, x.rank - 1))


@composite_with(Trait.INTERNAL)
def pack(b: Value, *, width: int) -> Value:
    """[..., depth, columns] as [..., panels, depth, width], in the computed dtype."""
    check(b.rank >= 2 and width > 0, "needs a matrix and a positive width")
    *outer, columns = b.shape
    panels, none = ceil_div(columns, width), (0,) * len(outer)
    extra = panels * width - columns
    padded = pad(b, literal(0, b.dtype), before=(*none, 0), after=(*none, extra))
    cut = _swap_panels_and_depth(reshape(padded, shape=(*outer, panels, width)))
    return as_dtype(cut, b.dtype.computed)


def _unpack(panels: Value, columns: Size, like: Value) -> Value:
    check(panels.rank >= 3, "panels have at least three axes")
    *batch, count, depth, width = panels.shape
    whole = reshape(_swap_panels_and_depth(panels), shape=(*batch, depth, count * width))
    return as_dtype(narrow(whole, axis=-1, start=0, count=columns), like.dtype)


@composite_with(Trait.INTERNAL)
def packed_matmul(a: Value, panels: Value, *, columns: Size) -> Value:
    return matmul(a, _unpack(panels, columns, a))


def filter_matrices(w: Value, groups: int) -> Value:
    """Filters as one [taps × channels, outputs] matrix per group, to suit channels-last input."""
    channels_last = transpose(w, perm=(0, *range(2, w.rank), 1))
    shape = (groups, w.shape[0] // groups, product(w.shape[1:]))
    return swap_last(reshape(channels_last, shape=shape))


def _filters(panels: Value, filters: Shape, groups: int, like: Value) -> Value:
    check(len(filters) > 2 and groups > 0, "needs filters with a window, and a group")
    outputs, channels, *window = filters
    rows = swap_last(_unpack(panels, outputs // groups, like))
    return moved_axis(reshape(rows, shape=(outputs, *window, channels)), -1, 1)


@composite_with(Trait.INTERNAL)
def packed_conv(
    x: Value,
    panels: Value,
    *,
    filters: Shape,
    strides: Ints,
    dilations: Ints,
    before: Shape,
    after: Shape,
    groups: int,
) -> Value:
    """`conv` with `pack(filter_matrices(w))`, where `filters` is the shape of `w`."""
    w = _filters(panels, filters, groups, x)
    return conv(
        x, w, strides=strides, dilations=dilations, before=before, after=after, groups=groups
    )


@composite_with(Trait.INTERNAL)
def depthwise_conv(
    x: Value, taps: Value, *, strides: Ints, dilations: Ints, before: Shape, after: Shape
) -> Value:
    """`conv` with one filter for each channel, given as [*window, channels]."""
    *window, channels = taps.shape or (0,)
    if not isinstance(channels, int):
        raise Invalid("the number of channels must be static")
    w = transpose(taps, perm=(len(window), *range(len(window))))
    w = reshape(w, shape=(channels, 1, *window))
    return conv(
        x, w, strides=strides, dilations=dilations, before=before, after=after, groups=channels
    )


def paired(x: Value, axis: int) -> Value:
    """Each two i16s along an axis of even size as one i32, which the tile multiplies at once."""
    half = x.shape[axis] // 2
    low, high = (as_dtype(narrow(x, axis=axis, start=i, count=half, step=2), i32) for i in (0, 1))
    return bit_and(low, 0xFFFF) + shift_left(high, 16)


def _unpaired(x: Value, axis: int) -> Value:
    both = stack([as_dtype(x, i16), as_dtype(shift_right(x, 16), i16)], axis + 1)
    return reshape(both, shape=with_size(x.shape, axis, 2 * x.shape[axis]))


@composite_with(Trait.INTERNAL)
def paired_matmul(a: Value, panels: Value, *, columns: Size) -> Value:
    """`integer_matmul` with `pack(paired(b))`."""
    b = _unpack(panels, columns, panels)
    return integer_matmul(a, _unpaired(b, b.rank - 2))


@composite_with(Trait.INTERNAL)
def paired_conv(
    x: Value,
    panels: Value,
    *,
    filters: Shape,
    strides: Ints,
    dilations: Ints,
    before: Shape,
    after: Shape,
    groups: int,
) -> Value:
    """`integer_conv` with filters that are `paired` along their channels, and then packed."""
    w = _unpaired(_filters(panels, filters, groups, panels), 1)
    return integer_conv(
        x, w, strides=strides, dilations=dilations, before=before, after=after, groups=groups
    )
