"""Matrix products, Einsum and determinants."""

from opweld import opset
from opweld.errors import Unsupported
from opweld.formats.onnx.table import translates
from opweld.ir import Value
from opweld.opset import products, swap_last
from opweld.opset.einsum import einsum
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
    return products.determinant(x)
