"""Operators that draw random numbers. With a seed, the n-th run of a model is always the same."""

from collections.abc import Callable, Sequence
from typing import Any

from opweld import opset
from opweld.dtypes import FLOATS, DType, boolean, f64, i64
from opweld.formats.common.size_operands import scalar
from opweld.formats.common.table import takes_attributes
from opweld.formats.onnx.table import Node, translates
from opweld.formats.onnx.tensors import dtype_of
from opweld.ir import Shape, Value, check
from opweld.opset import as_dtype, literal, random
from opweld.opset.indexing import filled
from opweld.opset.ordering import cumulative


@takes_attributes
def _uniform(key: Value, shape: Shape, dtype: DType, *, low: float = 0, high: float = 1) -> Value:
    return random.uniform(key, shape, dtype) * (high - low) + low


@takes_attributes
def _normal(key: Value, shape: Shape, dtype: DType, *, mean: float = 0, scale: float = 1) -> Value:
    keys = (key, random.derived_key(key, literal(0, i64)))
    return random.normal(keys, shape, dtype) * scale + mean


def _register(name: str, draw: Callable[..., Value]) -> None:
    @takes_attributes
    def drawn(
        shape: Shape, dtype: DType, node: Node, *, seed: float | None = None, **attributes: Any
    ) -> Value:
        check(dtype in FLOATS, f"cannot draw {dtype}")
        return draw(node.random_key(seed), shape, dtype, **attributes)

    @translates(name)
    def of_shape(*, shape: Sequence[int], dtype: int = 1, node: Node, **attributes: Any) -> Value:
        return drawn(tuple(shape), dtype_of(dtype), node, **attributes)

    @translates(f"{name}Like")
    def like(x: Value, *, dtype: int = 0, node: Node, **attributes: Any) -> Value:
        return drawn(x.shape, dtype_of(dtype) if dtype else x.dtype, node, **attributes)


_register("RandomUniform", _uniform)
_register("RandomNormal", _normal)


@translates("Bernoulli")
def bernoulli(chance: Value, *, dtype: int = 0, seed: float | None = None, node: Node) -> Value:
    """The standard's body draws ones with the opposite chance."""
    drawn = random.uniform(node.random_key(seed), chance.shape, f64)
    return as_dtype(
        opset.less(drawn, as_dtype(chance, f64)), dtype_of(dtype) if dtype else chance.dtype
    )


@translates("Multinomial")
def multinomial(
    logits: Value, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None, node: Node
) -> Value:
    check(logits.rank == 2, f"takes rank 2, not {logits.rank}")
    batch, classes = logits.shape
    edges = cumulative(opset.softmax(as_dtype(logits, f64), axes=(1,)), axis=1, combine="add")
    drawn = random.uniform(node.random_key(seed), (batch, sample_size, 1), f64)
    passed = as_dtype(opset.less_equal(opset.unsqueeze(edges, [1]), drawn), i64)
    chosen = opset.minimum(opset.reduce_sum(passed, axes=(2,)), opset.tensor_of(classes - 1))
    return as_dtype(opset.squeeze(chosen, [2]), dtype_of(dtype))


@translates("Dropout")
def dropout(
    x: Value,
    ratio: Value | float | None = None,
    training: Value | None = None,
    *,
    seed: int | None = None,
    node: Node,
) -> list[Value]:
    if training is None or opset.known_scalar(training) == 0:
        return [x, filled(x.shape, 1, boolean if node.opset >= 10 else x.dtype)]
    dtype = x.dtype.computed
    share = scalar(ratio, dtype) if isinstance(ratio, Value) else literal(0.5, dtype)
    share *= scalar(training, dtype)
    kept = opset.less_equal(share, random.uniform(node.random_key(seed), x.shape, dtype))
    return [as_dtype(as_dtype(x, dtype) * as_dtype(kept, dtype) / (1 - share), x.dtype), kept]
