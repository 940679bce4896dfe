"""Reductions. The reduced axes stay, with size 1; `squeeze` drops them for free."""

from collections.abc import Callable
from typing import Any, ParamSpec

import numpy as np

from opweld.dtypes import NUMBERS, Array, DType
from opweld.ir import Definition, TensorType, Trait, Value, composite
from opweld.ir.sizes import product
from opweld.opset.elementwise import add, as_dtype, common_dtype, maximum, minimum, mul, widened
from opweld.opset.sources import tensor_of

P = ParamSpec("P")

# For each reduction, the operation that combines two elements, and its identity in a dtype.
MONOIDS: dict[Definition[...], tuple[Definition[...], Callable[[DType], float]]] = {}


def lowest(dtype: DType) -> float:
    return -np.inf if dtype.is_float else int(np.iinfo(dtype.numpy).min)


def highest(dtype: DType) -> float:
    return np.inf if dtype.is_float else int(np.iinfo(dtype.numpy).max)


def _reduced(x: Value, *, axes: tuple[int, ...]) -> TensorType:
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return TensorType(common_dtype(x, among=NUMBERS), shape)


def _reduction(
    name: str, rule: Callable[P, TensorType], combine: Definition[...], identity: Callable[..., Any]
) -> Definition[P]:
    def reference(x: Array, *, axes: tuple[int, ...]) -> Any:
        ufunc: Any = combine.reference
        wide = np.float64 if x.dtype.kind == "f" else x.dtype
        return ufunc.reduce(x, axes, wide, keepdims=True, initial=identity(DType.of(x.dtype)))

    definition = Definition(name, rule, reference=reference, traits=Trait.REDUCTION)
    MONOIDS[definition] = (combine, identity)
    return definition


reduce_sum = _reduction("reduce_sum", _reduced, add, lambda _: 0)
reduce_prod = _reduction("reduce_prod", _reduced, mul, lambda _: 1)
reduce_max = _reduction("reduce_max", _reduced, maximum, lowest)
reduce_min = _reduction("reduce_min", _reduced, minimum, highest)


@composite
def mean(x: Value, *, axes: tuple[int, ...]) -> Value:
    wide = widened(x)  # a count or a sum soon overflows float16
    count = tensor_of(product(x.shape[axis] for axis in axes), wide.dtype)
    return as_dtype(reduce_sum(wide, axes=axes) / count, x.dtype)


def moments(x: Value, axes: tuple[int, ...]) -> tuple[Value, Value]:
    """The mean and the variance."""
    centred = x - (average := mean(x, axes=axes))
    return average, mean(centred * centred, axes=axes)
