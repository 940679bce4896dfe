"""Products of so little depth that calling the tile would cost more than its work.

Part of the right operand stays in registers, and each sum goes straight to the epilogue.
"""

from functools import reduce
from math import ceil

from opweld.backend.target import Tiling
from opweld.dsl.control import loop, vectors
from opweld.dsl.function import target
from opweld.dsl.layout import Run, merge_axes
from opweld.dsl.memory import by_stride
from opweld.dsl.values import Int, Val, fma, minimum, val
from opweld.dsl.view import Point, View, unravel
from opweld.dtypes import DType
from opweld.ir import Size
from opweld.ir.sizes import at_most, ceil_div
from opweld.kernels.core.group import Epilogue
from opweld.kernels.core.task import share, tunable
from opweld.kernels.loops.nest import count_of

_HELD = 8  # vectors of the right operand
_CHAIN = 8  # dependent multiply-adds
_BLOCK = 2048  # results, which the rows of a unit of work have between them
_FEWEST_ROWS = 4


def is_shallow(t: Tiling, dtype: DType, depth: Size, columns: Size) -> bool:
    """Whether the depth is tiny, or the whole right operand is about as large as the registers."""
    if not isinstance(depth, int) or depth == 0:
        return False
    is_small = at_most(depth * ceil_div(columns, t.lanes(dtype)), 2 * t.rows * t.vectors)
    return depth <= _HELD or (is_small and columns != 0 and dtype.computed is dtype)


def multiply_shallow(out: Epilogue, a: View, b: View) -> None:
    (*leading, columns), depth = out.shape, a.shape[-1]
    assert isinstance(depth, int)
    last, dtype = len(leading), b.dtype.computed
    a, b = a.broadcast((*leading, depth)), b.broadcast((*leading[:-1], depth, columns))
    lanes = target().tiling.lanes(dtype) * (2 if 2 * depth <= _HELD else 1)
    if isinstance(columns, int):
        lanes = min(lanes, 1 << max(columns - 1, 1).bit_length())
    batch_axes = [axis for axis in range(last - 1) if b.strides[axis] != 0]
    row_axes = [axis for axis in range(last) if axis not in batch_axes]
    *outer, (axis, rows) = merge_axes(out.shape, row_axes, [*out.layouts, a.layout]) or [
        Run(last - 1, 1)
    ]
    outer += merge_axes(out.shape, batch_axes, [*out.layouts, a.layout, b.layout])
    height = tunable("rows", _BLOCK // (columns + 1)) + _FEWEST_ROWS
    blocks = ceil_div(rows, height)
    cycles = count_of(outer) * rows * ceil_div(columns, lanes) * (depth + out.cost)
    with loop(*share(count_of(outer) * blocks, cycles=cycles)) as unit:
        index, top = unravel(unit // blocks, outer), unit % blocks * height
        matrix = b.matrix({each: at for each, at in index.items() if each in batch_axes})

        def some_columns(column: Val, count: Int) -> None:
            terms = [
                matrix.load(Point({0: k}).along(1, column, lanes, count)) for k in range(depth)
            ]

            def some_rows(step: Int) -> None:
                with loop(top, minimum(top + height, rows)) as row:
                    place = index | {axis: row}
                    left, sums = a.pointer(place), [val(0, dtype, lanes)] * ceil(depth / _CHAIN)
                    for k, term in enumerate(terms):
                        sums[k // _CHAIN] = fma(left[k * step], term, sums[k // _CHAIN])
                    total = reduce(Val.__add__, sums)
                    out.store(Point(place).along(last, column, lanes, count), total)

            by_stride(a.strides[-1], some_rows)

        vectors(columns, lanes, some_columns)
