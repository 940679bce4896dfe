"""Rearranging the lanes of vectors."""

from collections.abc import Callable, Sequence

from opweld.dsl.values import Val


def picked(vectors: Sequence[Val], picks: Sequence[int]) -> Val:
    """These lanes of the vectors, which are numbered on from one to the next.

    There are as many picks as each vector has lanes.
    """
    lanes, result = len(picks), vectors[picks[0] // len(picks)]
    chosen = [pick % lanes for pick in picks]
    for number in sorted({pick // lanes for pick in picks} - {picks[0] // lanes}):
        mixed = [
            lanes + p % lanes if p // lanes == number else chosen[i] for i, p in enumerate(picks)
        ]
        result, chosen = result.interleaved(vectors[number], mixed), list(range(lanes))
    return result.shuffled(chosen)


def fold_groups(vectors: Sequence[Val], combine: Callable[[Val, Val], Val]) -> Val:
    """A lane for each group of `len(vectors)` neighbouring lanes, folded as `Val.fold` would."""
    while (width := len(vectors)) > 1:
        low = [i for i in range(2 * vectors[0].lanes) if i % width < width // 2]
        high = [i + width // 2 for i in low]
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [combine(a.interleaved(b, low), a.interleaved(b, high)) for a, b in pairs]
    return vectors[0]


def permuted(vector: Val, picks: Val) -> Val:
    """Lanes that are chosen at run time. LLVM finds the one instruction, where there is one."""
    result = vector
    for lane in range(vector.lanes):
        result = result.with_lane(lane, vector[picks[lane]])
    return result
