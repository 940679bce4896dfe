"""Matrix products, Einsum and determinants."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from opweld import opset
from opweld.errors import Unsupported
from opweld.formats.onnx.table import translates
from opweld.ir import Size, Value, check
from opweld.ir.sizes import broadcast, product
from opweld.opset import literal, reshape, swap_last, where
from opweld.opset.indexing import filled, gather_elements, positions
from opweld.opset.loops import scan
from opweld.opset.ordering import arg_extreme
from opweld.opset.products import with_vectors
from opweld.opset.views import moved_axis


@translates("MatMul")
def matmul(a: Value, b: Value) -> Value:
    return with_vectors(opset.matmul, a, b)


@translates("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    if not a.dtype.is_float and (alpha % 1 or beta % 1):
        raise Unsupported("integers cannot be scaled by a fraction")
    y = matmul(swap_last(a) if transA and a.rank > 1 else a, swap_last(b) if transB else b)
    y = y if alpha == 1 else y * alpha
    return y if c is None or beta == 0 else y + (c if beta == 1 else c * beta)


class _Labelled(NamedTuple):
    """A tensor with a label for each axis. Those under an ellipsis are numbered from its end."""

    x: Value
    labels: list[str]

    def size(self, label: str) -> Size:
        return self.x.shape[self.labels.index(label)] if label in self.labels else 1

    def arranged(self, labels: Sequence[str]) -> Value:
        return opset.transpose(self.x, perm=tuple(map(self.labels.index, labels)))

    def summed_to(self, needed: Collection[str]) -> "_Labelled":
        axes = tuple(axis for axis, label in enumerate(self.labels) if label not in needed)
        total = opset.squeeze(opset.reduce_sum(self.x, axes=axes), axes) if axes else self.x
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
            square = opset.broadcast_to(square, shape=(*square.shape[:-2], size, size))
            flat = reshape(square, shape=(*square.shape[:-2], size * size))
            diagonal = opset.gather(
                flat, opset.iota(count=size) * opset.tensor_of(size + 1), axis=-1
            )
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
        whole = opset.broadcast_to(each.arranged(batch + own + inner), shape=lead + outer + depth)
        return reshape(whole, shape=(*lead, product(outer), product(depth)))

    left, right = matrices(a, rows), swap_last(matrices(b, columns))
    y = left @ right if inner else left * right
    shape = (*y.shape[:-2], *map(a.size, rows), *map(b.size, columns))
    return _Labelled(reshape(y, shape=shape), batch + rows + columns)


@translates("Einsum")
def einsum(first: Value, *others: Value, equation: str) -> Value:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms, inputs = left.split(","), [first, *others]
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


@translates("Det")
def determinant(x: Value) -> Value:
    """By Gaussian elimination, with the largest element of each column as its pivot."""
    check(x.rank >= 2, f"a tensor of rank {x.rank} is not a matrix")
    *batch, _, size = x.shape
    dtype, count = x.dtype.computed, product(batch)
    rows = positions((count, size, 1), 1)

    def eliminate(k: Value, a: Value, total: Value) -> tuple[list[Value], list[Value]]:
        column = opset.gather(a, opset.unsqueeze(k, [0]), axis=2)
        candidates = where(opset.less(rows, k), literal(-1, dtype), opset.absolute(column))
        best = arg_extreme(candidates, axis=1, largest=True)
        swapped = where(opset.equal(rows, k), best, where(opset.equal(rows, best), k, rows))
        a, column = (
            gather_elements(y, opset.broadcast_to(swapped, shape=y.shape), axis=1)
            for y in (a, column)
        )
        row, pivot = (opset.gather(y, opset.unsqueeze(k, [0]), axis=1) for y in (a, column))
        factor = where(opset.equal(pivot, 0), pivot, column / pivot)
        return [a - factor * row, total * where(opset.equal(best, k), pivot, -pivot)], []

    square = reshape(opset.as_dtype(x, dtype), shape=(count, size, size))
    (_, total), _ = scan(size, [square, filled((count, 1, 1), 1, dtype)], eliminate)
    return reshape(opset.as_dtype(total, x.dtype), shape=tuple(batch))
