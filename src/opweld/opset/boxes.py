"""Non-maximum suppression."""

from opweld.dtypes import i64
from opweld.ir import Value
from opweld.opset.activations import relu
from opweld.opset.elementwise import less, logical_and, logical_not, maximum, minimum, where
from opweld.opset.indexing import gather, nonzero
from opweld.opset.loops import Values, stacking_loop
from opweld.opset.ordering import argsort
from opweld.opset.reductions import reduce_min
from opweld.opset.sources import iota, literal, tensor_of
from opweld.opset.views import flattened, pick, reshape


def _greedy(edges: Value, most: Value, threshold: Value) -> Value:
    """The indices of the boxes that no better box overlaps. `edges` is [4, boxes], best first."""
    count = edges.shape[1]
    place, sides = iota(count=count), [pick(edges, 0, i) for i in range(4)]

    def area(top: Value, left: Value, bottom: Value, right: Value) -> Value:
        return relu(bottom - top) * relu(right - left)

    def choose(trip: Value, best: Value, waiting: Value) -> tuple[Value, Values, Values]:
        own = [gather(side, best, axis=0) for side in sides]
        shared = area(*map(maximum, own[:2], sides[:2]), *map(minimum, own[2:], sides[2:]))
        overlaps = less(threshold, shared / (area(*own) + area(*sides) - shared))
        stays = logical_and(less(best, place), logical_not(overlaps))
        waiting = where(stays, waiting, tensor_of(count))
        following = reshape(reduce_min(waiting, axes=(0,)), shape=())
        return goes_on(trip + 1, following), [following, waiting], [best]

    def goes_on(trip: Value, best: Value) -> Value:
        return logical_and(less(trip, most), less(best, tensor_of(count)))

    zero = literal(0, i64)
    return stacking_loop(goes_on(zero, zero), [zero, place], choose)[1][0]


def non_max_suppression(
    edges: Value, scores: Value, most: Value, overlap: Value, least_score: Value | None
) -> Value:
    """The indices of at most `most` boxes, best first, no two of which exceed `overlap`.

    `edges` is [4, boxes]: the lower two coordinates, then the upper two. The limits are scalars.
    """
    places = (
        flattened(nonzero(less(least_score, scores)))
        if least_score
        else iota(count=scores.shape[0])
    )
    places = gather(
        places, argsort(gather(scores, places, axis=0), axis=0, descending=True), axis=0
    )
    return gather(places, _greedy(gather(edges, places, axis=1), most, overlap), axis=0)
