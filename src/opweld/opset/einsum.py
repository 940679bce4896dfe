"""Einstein summation, as a chain of batched matrix products."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from opweld.ir import Size, Value, check
from opweld.ir.sizes import broadcast, product
from opweld.opset.indexing import gather
from opweld.opset.reductions import reduce_sum
from opweld.opset.sources import iota, tensor_of
from opweld.opset.views import broadcast_to, moved_axis, reshape, squeeze, swap_last, transpose


class _Labelled(NamedTuple):
    """A tensor with a label for each axis. Those under an ellipsis are numbered from its end."""

    x: Value
    labels: list[str]

    def size(self, label: str) -> Size:
        return self.x.shape[self.labels.index(label)] if label in self.labels else 1

    def arranged(self, labels: Sequence[str]) -> Value:
        return transpose(self.x, perm=tuple(map(self.labels.index, labels)))

    def summed_to(self, needed: Collection[str]) -> "_Labelled":
        axes = tuple(axis for axis, label in enumerate(self.labels) if label not in needed)
        total = squeeze(reduce_sum(self.x, axes=axes), axes) if axes else self.x
        return _Labelled(total, [label for label in self.labels if label in needed])


def _labels(term: str, hidden: int) -> list[str]:
    before, ellipsis, after = term.partition("...")
    check(not (before + after) or (before + after).isalpha(), f"cannot read the term {term!r}")
    return [*before, *(str(i) for i in range(hidden * bool(ellipsis), 0, -1)), *after]


def _with_diagonals_taken(x: Value, labels: list[str]) -> _Labelled:
    check(len(labels) == x.rank, f"a term has {len(labels)} labels for rank {x.rank}")
    for second, label in enumerate(labels):
        if (first := labels.index(label)) < second:
            square, size = moved_axis(moved_axis(x, second, -1), first, -1), x.shape[first]
            square = broadcast_to(square, shape=(*square.shape[:-2], size, size))
            flat = reshape(square, shape=(*square.shape[:-2], size * size))
            diagonal = gather(flat, iota(count=size) * tensor_of(size + 1), axis=-1)
            others = [each for i, each in enumerate(labels) if i not in (first, second)]
            return _with_diagonals_taken(diagonal, [*others, label])
    return _Labelled(x, labels)


def _contracted(a: _Labelled, b: _Labelled, needed: set[str]) -> _Labelled:
    """One batched matrix product."""
    a, b = a.summed_to({*needed, *b.labels}), b.summed_to({*needed, *a.labels})
    shared = [label for label in a.labels if label in b.labels]
    batch, inner = ([x for x in shared if (x in needed) == kept] for kept in (True, False))
    depth = tuple(broadcast(a.size(label), b.size(label)) for label in inner)
    rows, columns = ([label for label in each.labels if label not in shared] for each in (a, b))

    def matrices(each: _Labelled, own: list[str]) -> Value:
        lead, outer = (tuple(map(each.size, labels)) for labels in (batch, own))
        if own and each.labels[-1] in own:  # if merging axes needs a copy, it transposes nothing
            whole = broadcast_to(each.arranged(batch + inner + own), shape=lead + depth + outer)
            return swap_last(reshape(whole, shape=(*lead, product(depth), product(outer))))
        whole = broadcast_to(each.arranged(batch + own + inner), shape=lead + outer + depth)
        return reshape(whole, shape=(*lead, product(outer), product(depth)))

    left, right = matrices(a, rows), swap_last(matrices(b, columns))
    y = left @ right if inner else left * right
    shape = (*y.shape[:-2], *map(a.size, rows), *map(b.size, columns))
    return _Labelled(reshape(y, shape=shape), batch + rows + columns)


def einsum(equation: str, inputs: Sequence[Value]) -> Value:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    check(len(terms) == len(inputs), f"{len(terms)} terms are given for {len(inputs)} inputs")
    hidden = [x.rank - len(term.replace("...", "")) for term, x in zip(terms, inputs, strict=True)]
    operands = list(map(_with_diagonals_taken, inputs, map(_labels, terms, hidden)))
    if not arrow:
        counts = Counter(filter(str.isalpha, left))
        right = "..." + "".join(sorted(label for label in counts if counts[label] == 1))
    wanted = _labels(right, max(hidden))
    total = operands.pop(0)
    while operands:
        following = operands.pop(0)
        total = _contracted(total, following, {*wanted}.union(*(x.labels for x in operands)))
    total = total.summed_to(wanted)
    check(sorted(wanted) == sorted(total.labels), f"the inputs cannot give the result {right!r}")
    return total.arranged(wanted)
