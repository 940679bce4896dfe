"""ATen's table of translations, what each is given, and PyTorch's decompositions for the rest."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from opweld import opset
from opweld.dtypes import DType
from opweld.errors import Unsupported
from opweld.formats.common.table import Table, Translation
from opweld.ir import Shape, Size, Value, count_axis
from opweld.ir.sizes import Symbolic
from opweld.opset import libm
from opweld.opset.views import undoing

if TYPE_CHECKING:
    from opweld.formats.aten.translator import Translator

Scalar = Value | Size | float

# For operators such as "max", "max.dim" or "prims.iota", whose schemas have checked the arguments.
# A function takes an `Out`, and then the operator's arguments. Its results are then converted, and
# reshaped or broadcast, to what PyTorch says that they are. It may give None for one that it cannot
# compute, and raises `Unsupported` if it cannot translate the node at all.
TRANSLATIONS = Table(partial(Translation, checks_types=False))
translates = TRANSLATIONS.translates


@cache
def translation_of(target: Any) -> Translation | None:
    if isinstance(target, torch._ops.HigherOrderOperator):
        return TRANSLATIONS.get(f"higher_order.{target.__name__}")
    if not isinstance(target, torch._ops.OpOverload) or target._schema.is_mutable:
        return None
    name = str(target).removeprefix("aten.")
    return TRANSLATIONS.get(name) or TRANSLATIONS.get(name.rpartition(".")[0])


class Out:
    """The node that is being translated, and the type of its first result."""

    def __init__(self, node: torch.fx.Node, translator: Translator) -> None:
        self.node, self.translator = node, translator

    @property
    def example(self) -> Any:
        found = self.node.meta["val"]
        return next(x for x in found if x is not None) if isinstance(found, Sequence) else found

    @property
    def dtype(self) -> DType:
        return dtype_of(self.example.dtype)

    @property
    def shape(self) -> Shape:
        return self.translator.sizes.shape(self.example.shape)

    def argument(self, place: int) -> Any:
        """An argument as PyTorch traced it."""
        given = self.node.args[place]
        return given.meta["val"] if isinstance(given, torch.fx.Node) else given

    def assume(self, margin: Size, reason: str) -> None:
        """Tracing takes sizes to be 2 or more, and so `margin` to be 0 or more."""
        self.translator.assume(margin, reason)

    def key(self) -> Value:
        """A new key for random numbers."""
        return self.translator.next_key()


@cache
def dtype_of(dtype: torch.dtype) -> DType:
    found = DType.named(str(dtype).removeprefix("torch."))
    need(not found.is_complex, "it has complex numbers")
    return found


def need(holds: object, otherwise: str) -> None:
    if not holds:
        raise Unsupported(otherwise)


# The integers that a float wraps into. For wider signed ones, eager's result depends on the CPU.
_UNSIGNED = {
    **dict.fromkeys((DType.i8, DType.u8), DType.u8),
    **dict.fromkeys((DType.i16, DType.u16), DType.u16),
    DType.u32: DType.u32,
}


def _wrapped(x: Value, dtype: DType) -> Value:
    """The low bits of a float's whole part. Each step is exact, and needs no wide integers."""
    whole = libm.trunc(opset.as_dtype(x, DType.f64) if dtype.bits > 16 else widened(x))
    span = 2.0**dtype.bits
    return opset.as_dtype(whole - opset.floor(whole * (1 / span)) * span, dtype)


def tensor(x: Scalar, dtype: DType) -> Value:
    """A tensor, size or number in this dtype. Integers wrap, as in PyTorch."""
    if isinstance(x, Value):
        wraps = x.dtype.is_float and dtype in _UNSIGNED
        return opset.as_dtype(_wrapped(x, _UNSIGNED[dtype]) if wraps else x, dtype)
    if isinstance(x, Symbolic):
        return opset.tensor_of(x, dtype)
    need(isinstance(x, int | float), f"it has the argument {x!r}")
    with np.errstate(all="ignore"):
        return opset.constant(value=np.array(x).astype(dtype.numpy))


def unwrapped(x: Scalar, dtype: DType) -> Value:
    """As `tensor`, for the operators that refuse a number which the dtype cannot hold."""
    if isinstance(x, int | float) and dtype is not DType.bool:
        name = getattr(torch, dtype.full_name)
        limits = torch.finfo(name) if dtype.is_float else torch.iinfo(name)
        fits = min(limits.min, -limits.max) <= x <= limits.max
        need(fits or (dtype.is_float and not math.isfinite(x)), f"{x} overflows {dtype.full_name}")
    return tensor(x, dtype)


def widened(x: Value) -> Value:
    """In a dtype that arithmetic is defined for and loses nothing in."""
    return opset.as_dtype(x, arithmetic(x.dtype))


def arithmetic(dtype: DType) -> DType:
    return DType.u8 if dtype is DType.bool else dtype.computed


def number(x: Scalar) -> float:
    need(isinstance(x, int | float), "a number is known only at run time")
    assert isinstance(x, int | float)
    return x


def with_axis(x: Value, dim: int) -> tuple[Value, int]:
    """PyTorch lets a scalar have the axis 0."""
    x = x if x.rank else opset.reshape(x, shape=(1,))
    return x, count_axis(dim, x.rank)


def axes_of(x: Value, dims: int | Iterable[int] | None) -> tuple[int, ...]:
    """None and [] are all of them."""
    listed = [dims] if isinstance(dims, int) else list(dims or range(x.rank))
    return tuple(sorted(count_axis(dim, x.rank) for dim in listed)) if x.rank else ()


def restored(flat: Value, shape: Shape, order: Sequence[int]) -> Value:
    """The tensor of `shape` that was transposed to `order`, and then reshaped, to give `flat`."""
    ordered = opset.reshape(flat, shape=tuple(shape[axis] for axis in order))
    return opset.transpose(ordered, perm=undoing(order))


def filled(shape: Shape, value: Scalar, dtype: DType) -> Value:
    return opset.broadcast_to(tensor(value, dtype), shape=shape)


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """PyTorch's own, for each operator that has no translation."""
    from opweld.formats.aten.decompositions import OURS

    known = {**torch._decomp.decomposition_table, **torch._decomp.core_aten_decompositions()}
    return {
        op: function
        for op, function in known.items()
        if isinstance(op, torch._ops.OpOverload)
        and not (translation_of(op) or op._schema.is_mutable or str(op).split(".")[1] in _KEPT)
    } | OURS


# These are left to PyTorch whole: their decompositions are views of memory, or are no simpler.
_KEPT = {"empty_strided", "is_same_size", "sym_numel", "complex", "polar", "frexp", "resize"}
