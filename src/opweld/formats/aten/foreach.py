"""The `_foreach` operators, as one operator for each tensor of their lists."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _norm(x: Tensor, ord: float = 2, dtype: torch.dtype | None = None) -> Any:
    return torch.linalg.vector_norm(x, ord, dtype=dtype)


# Those that differ from the operator of the same name.
_FOR_ONE: dict[str, Callable[..., Any]] = {
    "addcdiv": lambda x, a, b, value=1: torch.addcdiv(x, a, b, value=value),
    "addcmul": lambda x, a, b, value=1: torch.addcmul(x, a, b, value=value),
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": _norm,
}


def _for_each(function: Callable[..., Any]) -> Callable[..., list[Tensor]]:
    def decomposed(*arguments: Any, **options: Any) -> list[Tensor]:
        count = len(next(x for x in arguments if isinstance(x, list | tuple)))
        columns = (x if isinstance(x, list | tuple) else [x] * count for x in arguments)
        return [function(*row, **options) for row in zip(*columns, strict=True)]

    return decomposed


def _decompositions() -> Iterator[tuple[Any, Callable[..., Any]]]:
    for listed in (name for name in dir(torch) if name.startswith("_foreach_")):
        name = listed.removeprefix("_foreach_").rstrip("_")
        if function := _FOR_ONE.get(name) or getattr(aten, name, None):
            packet = getattr(aten, f"_foreach_{name}")
            for op in (getattr(packet, overload) for overload in packet.overloads()):
                reads_numbers = any(x.name == "scalars" for x in op._schema.arguments)
                if not (op._schema.is_mutable or (reads_numbers and op._overloadname == "Tensor")):
                    yield op, _for_each(function)


FOREACH = dict(_decompositions())
