"""Summing overlapping windows back into an image."""

from opweld.dsl.control import loop, vectors
from opweld.dsl.function import target
from opweld.dsl.layout import Layout, Run
from opweld.dsl.values import Int, Val, val, where
from opweld.dsl.view import Point, View, unravel
from opweld.dtypes import NUMBERS
from opweld.ir.sizes import Shape, estimate, product, round_up
from opweld.kernels.core.group import Epilogue
from opweld.kernels.core.registry import Form, kernel
from opweld.kernels.core.task import scratch
from opweld.kernels.loops.nest import count_of, sweep
from opweld.kernels.loops.strides import with_usual_strides
from opweld.opset import coordinates
from opweld.opset.windows import Ints

_WIDEST_GAP = 4  # between the elements of a vector that is spread out with zeros


@kernel(coordinates.overlap_add, Form.WHOLE, dtypes=NUMBERS)
def overlap_add(
    out: Epilogue, blocks: View, *, space: Shape, strides: Ints, dilations: Ints
) -> None:
    """A plane is summed in scratch, whose rows have room for whole vectors.

    Seen through the windows, it has the blocks' shape.
    """
    dtype, last = blocks.dtype.computed, blocks.rank - 1
    # Vectors need near neighbours in the image: the positions, or else the taps.
    by_taps = strides[-1] > _WIDEST_GAP >= dilations[-1]
    along, gap = (last - len(space), dilations[-1]) if by_taps else (last, strides[-1])
    widest = target().tiling.lanes(dtype)
    lanes = min(widest, 1 << max(estimate(blocks.shape[along]) - 1, 0).bit_length())
    lanes, gap = (lanes, gap) if gap <= _WIDEST_GAP else (1, 1)
    padded = Layout.dense((*space[:-1], round_up(space[-1] + lanes * gap, widest)))
    sums = View(scratch(dtype, product(padded.shape)), padded)
    moves = (
        n * by for each in (dilations, strides) for n, by in zip(padded.strides, each, strict=True)
    )
    windows = View(sums.origin, Layout(blocks.shape, (0, 0, *moves)))

    def add(blocks: View, point: Point, axis: int) -> None:
        if axis > last:
            terms = blocks.load(point).splat(lanes)
            terms = terms if point.count is lanes else where(point.mask, terms, 0)
            terms = terms.shuffled(
                [lanes if i % gap else i // gap for i in range(lanes * gap)] if lanes > 1 else [0]
            )
            total = windows.pointer(point.index)
            total.store(total.load(terms.lanes) + terms)
        elif axis == along:
            size = blocks.shape[axis]
            vectors(
                size, lanes, lambda at, n: add(blocks, point.along(axis, at, lanes, n), axis + 1)
            )
        else:
            with loop(blocks.shape[axis]) as i:
                add(blocks, point.moved({axis: i}), axis + 1)

    def one_plane(plane: Point) -> None:
        def write(at: Val, count: Int) -> None:
            point = row.along(len(space) - 1, at, widest, count)
            image.store(point, sums.pointer(point.index).load(widest))

        with loop(0, product(padded.shape), widest) as at:
            (sums.origin + at).store(val(0, dtype, widest))
        with_usual_strides(lambda usual: add(usual, plane, 2), blocks)
        image = View(out.view.pointer(plane.index), Layout(space, out.view.strides[2:]))
        rows = [Run(*each) for each in enumerate(space[:-1])]
        with loop(count_of(rows)) as position:
            row = Point(unravel(position, rows))
            vectors(space[-1], widest, write)

    planes = [Run(axis, blocks.shape[axis]) for axis in (0, 1)]
    sweep(planes, 1, product(blocks.shape[2:]) // 2, one_plane)
