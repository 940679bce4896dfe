"""Non-maximum suppression."""

from collections.abc import Sequence
from typing import NamedTuple

from opweld.dsl.control import loop, repeat_while, vectors, when
from opweld.dsl.function import target
from opweld.dsl.layout import Run
from opweld.dsl.memory import Ptr
from opweld.dsl.values import (
    Int,
    Val,
    Var,
    first_lanes,
    intrinsic,
    lane_bits,
    maximum,
    minimum,
    where,
)
from opweld.dsl.view import Point, View, unravel
from opweld.dtypes import i64
from opweld.ir import Size
from opweld.kernels.core.group import Epilogue
from opweld.kernels.core.registry import ANY_DTYPE, Form, kernel
from opweld.kernels.core.task import common, phase, scratch, share
from opweld.kernels.ranking.selection import Selector, key_of, key_type
from opweld.opset.boxes import unsuppressed_boxes

_GROWTH = 4  # of the number of boxes that are ranked, each time that they run out


class _Box(NamedTuple):
    top: Val
    left: Val
    bottom: Val
    right: Val

    @staticmethod
    def of(numbers: Sequence[Val], *, centred: bool) -> "_Box":
        pairs = list(zip(numbers[:2], numbers[2:], strict=True))
        if centred:
            return _Box(*(a - b * 0.5 for a, b in pairs), *(a + b * 0.5 for a, b in pairs))
        return _Box(*(minimum(a, b) for a, b in pairs), *(maximum(a, b) for a, b in pairs))

    @property
    def area(self) -> Val:
        return maximum(self.bottom - self.top, 0) * maximum(self.right - self.left, 0)

    def intersection_over_union(self, other: "_Box") -> Val:
        shared = _Box(*map(maximum, self[:2], other[:2]), *map(minimum, self[2:], other[2:])).area
        return shared / (self.area + other.area - shared)


@kernel(unsuppressed_boxes, Form.WHOLE, dtypes=[i64], inputs=[ANY_DTYPE] * 4)
def suppress(
    out: Epilogue,
    boxes: View,
    scores: View,
    overlap: View,
    *least_score: View,
    most: Size,
    centred: bool,
) -> None:
    """Each class takes its boxes from the best down, and tests each against those that it kept."""
    (images, classes, count), dtype = scores.shape, boxes.dtype.computed
    lines, lanes = [Run(0, images), Run(1, classes)], target().tiling.lanes(dtype)
    selector, sides = (
        Selector(key_type(dtype), count),
        [scratch(dtype, most + lanes) for _ in range(4)],
    )
    kept, totals = common(i64, images * classes * most), common(i64, images * classes)

    def is_suppressed(box: _Box, total: Val) -> Val:
        at, hits = Var(0), Var(0)
        with repeat_while(lambda: (at < total) & (hits == 0)):
            others = _Box(*((side + at).load(lanes) for side in sides))
            is_over = others.intersection_over_union(box) > overlap.load(Point())
            hits.set(lane_bits(is_over & first_lanes(minimum(total - at, lanes), lanes)))
            at.set(at + lanes)
        return hits != 0

    def one_class(line: Point, own: Ptr) -> Val:
        candidates = _read_keys(scores.row(line.index), least_score, selector.keys, lanes)
        total, tested, ranked = Var(0), Var(0), Var(most)
        with repeat_while(lambda: (total < most) & (tested < candidates)):
            ranked.set(minimum(ranked * _GROWTH, candidates))
            places = selector.smallest(ranked, count).places
            with repeat_while(lambda: (total < most) & (tested < ranked)):
                numbers = [
                    boxes.load(Point({0: line[0], 1: places[tested], 2: i})) for i in range(4)
                ]
                box = _Box.of(numbers, centred=centred)
                with when(~is_suppressed(box, total)):
                    for side, number in zip(sides, box, strict=True):
                        side[total] = number
                    own[total] = places[tested]
                    total.set(total + 1)
                tested.set(tested + 1)
        return total.get()

    cycles = images * classes * (count + most * 200)
    with phase(), loop(*share(images * classes, cycles=cycles)) as unit:
        totals[unit] = one_class(Point(unravel(unit, lines)), kept + unit * most)
    with phase():
        row = Var(0)

        def append(*numbers: Int) -> None:
            for column, number in enumerate(numbers):
                out.view.pointer({0: row, 1: column})[0] = number
            row.set(row + 1)

        with loop(images * classes) as unit, loop(totals[unit]) as i:
            append(unit // classes, unit % classes, kept[unit * most + i])
        with repeat_while(lambda: row < out.shape[0]):
            append(-1, -1, -1)


def _read_keys(scores: View, least_score: Sequence[View], keys: Ptr, lanes: int) -> Val:
    """It counts the scores that are high enough. The others rank last."""
    candidates = Var(0)

    def read(at: Val, count: Int) -> None:
        point = Point().along(0, at, lanes, count)
        score, is_high = scores.load(point).splat(lanes), point.mask
        for least in least_score:
            is_high &= score > least.load(Point())
        key = key_of(score, descending=True, nan_first=True)
        (keys + at).store(where(is_high, key, keys.dtype.limits[1]))
        candidates.set(candidates + intrinsic("ctpop", lane_bits(is_high)))

    vectors(scores.shape[0], lanes, read)
    return candidates.get()
