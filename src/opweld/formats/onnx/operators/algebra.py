"""Matrix products, Einsum and determinants."""

from opweld import opset
from opweld.errors import Unsupported
from opweld.formats.onnx.table import translates
from opweld.ir import Value, check
from opweld.ir.sizes import product
from opweld.opset import literal, reshape, swap_last, where
from opweld.opset.einsum import einsum
from opweld.opset.indexing import filled, gather_elements, positions
from opweld.opset.loops import scan
from opweld.opset.ordering import arg_extreme
from opweld.opset.products import with_vectors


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


@translates("Einsum")
def summation(first: Value, *others: Value, equation: str) -> Value:
    return einsum(equation, [first, *others])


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
