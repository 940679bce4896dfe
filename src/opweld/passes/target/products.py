"""Lowering matmul and convolution to the operations on packed weights, which have kernels."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from opweld import opset
from opweld.backend.target import Tiling
from opweld.dtypes import DType, f32, i32, u8
from opweld.ir import Definition, Size, Value
from opweld.ir.context import current_builder
from opweld.ir.sizes import at_most, estimate, product, round_up
from opweld.kernels.gemm.shallow import is_shallow
from opweld.opset import as_dtype, packed, quantised, recurrent, views
from opweld.opset.folding import evaluate
from opweld.opset.halves import HALVES, as_result, as_stored
from opweld.opset.indexing import filled, padded
from opweld.opset.quantised import centred
from opweld.passes.target.aliases import view_root
from opweld.passes.target.depthwise import (
    depthwise,
    dot_depthwise,
    is_exact_in_floats,
    panel_width,
    suits_dots,
)

_NARROW = 64  # columns, which about make one block
_TALL = 256  # rows
_CACHED = 8 << 20  # bytes, which stay in the last-level cache from their packing to their use
_SMALL = 1 << 22  # elements
_FEW = 4  # rows or columns
_SHORT = 31  # a depth that hardly fills a few vectors


def panels_of(tiling: Tiling, b: Value, pack: Callable[..., Value] = packed.pack) -> Value:
    columns = b.shape[-1] if isinstance(b.shape[-1], int) else 0
    return pack(b, width=tiling.width_for(b.dtype, columns))


def _is_reused(b: Value) -> bool:
    """Whether one packing serves many products: it is a weight, or a loop does not change it."""
    block = current_builder().block
    in_loop = block.parent is not None and block.parent.definition is opset.while_
    return opset.is_fixed(b) or (in_loop and view_root(b).block is not block)


def _is_shared_by_threads(a: Value, b: Value) -> bool:
    """Whether threads would split the rows, and each task pack the same few blocks again."""
    is_tall = at_most(_TALL, product(a.shape[:-1]))
    return b.rank == 2 and is_tall and at_most(product(b.shape) * b.dtype.bytes, _CACHED)


def _in_rows(a: Value) -> Value:
    return views.copy(a, order=tuple(range(a.rank)))


def _is_by_columns(x: Value) -> bool:
    op = x.producer
    return bool(op and op.definition is opset.transpose and op.attributes["perm"][-1] != x.rank - 1)


def _for_many_reads(x: Value, products: Size) -> Value:
    """Halves are widened for each block that reads them, so with many, once is cheaper."""
    is_reread = estimate(products) > 4 * _NARROW and not opset.is_fixed(x)
    return as_dtype(x, f32) if is_reread and x.dtype in HALVES else x


def _matmul(tiling: Tiling, a: Value, b: Value) -> Value:
    (rows, depth), columns = a.shape[-2:], b.shape[-1]
    if is_shallow(tiling, a.dtype, depth, columns):
        return packed.unpacked_matmul(a, _in_rows(b) if _is_by_columns(b) else b)
    if at_most(columns, _FEW) and not at_most(rows, columns) and not at_most(depth, _SHORT):
        # Few columns would leave most lanes idle, but as few rows they fill them.
        left = _in_rows(opset.swap_last(b)) if opset.is_fixed(b) else opset.swap_last(b)
        return opset.swap_last(_matmul(tiling, left, opset.swap_last(a)))
    if _is_by_columns(a) and estimate(columns) > _NARROW and not at_most(rows, _FEW):
        a = _in_rows(a)  # one transpose is cheaper than a gather for each block of columns
    if _is_reused(b) or _is_shared_by_threads(a, b):
        if tiling.dots.pairs(a.dtype):
            panels = panels_of(tiling, b, packed.pack_words)
            return packed.dot_matmul(_whole_words(a, -1), panels, columns=columns)
        panels = panels_of(tiling, as_stored(b))
        sums = packed.packed_matmul(_for_many_reads(a, columns), panels, columns=columns)
        return as_result(sums, a.dtype)
    if {*a.shape[:-1], *b.shape[:-2]} == {1} and b.dtype.is_float and at_most(columns, _NARROW):
        # Threads can share so small a result only by its depth, as `mv` does.
        matrix = opset.swap_last(opset.reshape(b, shape=b.shape[-2:]))
        vector = opset.mv(matrix, opset.reshape(a, shape=a.shape[-1:]))
        return opset.reshape(vector, shape=(*(1,) * (max(a.rank, b.rank) - 1), columns))
    return packed.unpacked_matmul(a, b)


def _conv(tiling: Tiling, x: Value, w: Value, *, groups: int, **geometry: Any) -> Value:
    if width := panel_width(tiling, w.dtype, w.shape, groups):
        return depthwise(x, w, width, groups=groups, **geometry)
    if tiling.dots.pairs(x.dtype) and 2 * (pairs := w.shape[1] // 2) == w.shape[1]:
        panels = panels_of(tiling, packed.filter_matrices(w, groups), packed.pack_words)
        filters, zero = views.with_size(w.shape, 1, pairs), opset.literal(0, x.dtype)
        return packed.dot_conv(x, panels, zero, filters=filters, groups=groups, **geometry)
    panels = panels_of(tiling, packed.filter_matrices(as_stored(w), groups))
    read = _for_many_reads(x, w.shape[0] // groups * product(w.shape[2:]))
    sums = packed.packed_conv(read, panels, filters=w.shape, groups=groups, **geometry)
    return as_result(sums, x.dtype)


def _whole_words(x: Value, axis: int) -> Value:
    size = x.shape[axis]
    return padded(x, axis, 0, round_up(size, packed.per_word(x.dtype)) - size)


def _panels_of_words(tiling: Tiling, b: Value, left: DType) -> Value:
    if not (tiling.dots.saturates and left is u8):
        return panels_of(tiling, b, packed.pack_words)
    narrow = replace(tiling, wide=(0, 0))  # a wider row is more often marked
    return packed.with_marks(panels_of(narrow, b, packed.pack_words))


def _dot_matmul(tiling: Tiling, a: Value, b: Value) -> Value:
    panels = _panels_of_words(tiling, b, a.dtype)
    return packed.dot_matmul(_whole_words(a, -1), panels, columns=b.shape[-1])


def _dot_conv(
    tiling: Tiling, x: Value, w: Value, fill: Value, *, groups: int, **geometry: Any
) -> Value:
    channels, w = w.shape[1], _whole_words(w, 1)
    if w.shape[1] != channels:
        by_group = opset.reshape(x, shape=(x.shape[0], groups, channels, *x.shape[2:]))
        shape = views.with_size(x.shape, 1, groups * w.shape[1])
        x = opset.reshape(_whole_words(by_group, 2), shape=shape)
    panels = _panels_of_words(tiling, packed.filter_matrices(w, groups), x.dtype)
    filters = views.with_size(w.shape, 1, w.shape[1] // packed.per_word(w.dtype))
    return packed.dot_conv(x, panels, fill, filters=filters, groups=groups, **geometry)


def _shift_into(dtype: DType, q: Value) -> int:
    """The offset that moves quantised values and their zero point into the range of `dtype`."""
    (low, high), (least, most) = q.dtype.limits, dtype.limits
    return int(max(least - low, 0) + min(most - high, 0))


def _as_bytes(dtype: DType, q: Value, zero_point: Value) -> tuple[Value, Value]:
    shift = _shift_into(dtype, q)
    moved = as_dtype(q, i32) + shift if shift else q
    return as_dtype(moved, dtype), as_dtype(zero_point, i32) + shift


def _is_symmetric(zero_point: Value) -> bool:
    """Whether the zero point is 0 once the quantised values are signed bytes."""
    array = evaluate(zero_point)
    symmetric = -_shift_into(DType.i8, zero_point)
    return array is not None and bool((array.astype(int) == symmetric).all())


def _total(x: Value, axes: tuple[int, ...]) -> Value:
    """A small weight is summed now, in less time than a kernel for its shape takes to compile."""
    is_small = opset.is_fixed(x) and at_most(product(x.shape), _SMALL)
    if is_small and (array := evaluate(x)) is not None:
        return opset.literal(array.sum(axes, i32.numpy, keepdims=True), i32)
    return opset.reduce_sum(as_dtype(x, i32), axes=axes)


def _integer_matmul(tiling: Tiling, a: Value, a_zp: Value, b: Value, b_zp: Value) -> Value:
    """Multiply the quantised values as they are, then subtract the zero points' contribution."""
    if {*a_zp.shape[-1:], *b_zp.shape[-2:-1]} - {1}:
        return _dot_matmul(tiling, centred(a, a_zp), centred(b, b_zp))
    left, left_zp = _as_bytes(tiling.dots.activations, a, a_zp)
    right, right_zp = _as_bytes(DType.i8, b, b_zp)
    sums = _dot_matmul(tiling, left, right) - left_zp * _total(centred(b, b_zp), (b.rank - 2,))
    return sums if _is_symmetric(b_zp) else sums - _total(left, (a.rank - 1,)) * right_zp


def _integer_conv(
    tiling: Tiling, x: Value, x_zp: Value, w: Value, w_zp: Value, **geometry: Any
) -> Value:
    """As `_integer_matmul`. The padding holds the input's zero point."""
    groups, is_per_tensor = geometry["groups"], set(x_zp.shape) <= {1}
    if is_per_tensor and suits_dots(x, w, groups):
        x, zero_point = _as_bytes(tiling.dots.activations, x, x_zp)
        filters = _as_bytes(DType.i8, w, w_zp)[0] if _is_symmetric(w_zp) else centred(w, w_zp)
        sums = dot_depthwise(tiling, x, filters, _fill(zero_point, x), **geometry)
    elif is_exact_in_floats(w.shape) and (width := panel_width(tiling, f32, w.shape, groups)):
        filters = as_dtype(centred(w, w_zp), f32)
        return as_dtype(depthwise(centred(x, x_zp), filters, width, **geometry), i32)
    elif is_per_tensor and (groups == 1 or _is_symmetric(w_zp)):
        x, zero_point = _as_bytes(tiling.dots.activations, x, x_zp)
        filters, filter_zp = _as_bytes(DType.i8, w, w_zp)
        sums = _dot_conv(tiling, x, filters, _fill(zero_point, x), **geometry)
        if not _is_symmetric(w_zp):
            ones = filled((1, *w.shape[1:]), 1, DType.i8)
            windows = _dot_conv(tiling, x, ones, _fill(zero_point, x), **geometry)
            sums -= windows * _by_filter(filter_zp, sums)
    else:
        x, w = centred(x, x_zp), centred(w, w_zp)
        return _dot_conv(tiling, x, w, opset.literal(0, x.dtype), **geometry)
    if opset.known_scalar(zero_point) == 0:
        return sums
    totals = _total(centred(w, w_zp), tuple(range(1, w.rank)))
    return sums - opset.reshape(zero_point, shape=(1,)) * _by_filter(totals, sums)


def _fill(zero_point: Value, x: Value) -> Value:
    return as_dtype(opset.reshape(zero_point, shape=()), x.dtype)


def _by_filter(x: Value, sums: Value) -> Value:
    return opset.reshape(x, shape=(product(x.shape), *(1,) * (sums.rank - 2)))


def _recurrent(
    tiling: Tiling, given: Value, weights: Value, *others: Value, **attributes: Any
) -> Sequence[Value]:
    width = tiling.width(weights.dtype)
    panels = recurrent.pack_gates(as_stored(weights), len(attributes["gates"]), width)
    return recurrent.packed_recurrent.results(given, panels, *others, **attributes)


LOWERINGS: dict[Definition[...], Callable[..., Value | Sequence[Value]]] = {
    recurrent.recurrent: _recurrent,
    opset.matmul: _matmul,
    opset.conv: _conv,
    quantised.integer_matmul: _integer_matmul,
    quantised.integer_conv: _integer_conv,
}
