"""Tensor types and source locations."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from opweld.dtypes import DType
from opweld.ir.sizes import Shape

_MOST_NODES = 64  # or a long chain of rewrites would take quadratic time


class TensorType(NamedTuple):
    dtype: DType
    shape: Shape

    def __repr__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Location:
    """The nodes of the user's model that an operation came from, or its line in a text."""

    nodes: tuple[str, ...] = ()
    file: str = ""
    line: int = 0

    def __bool__(self) -> bool:
        return bool(self.nodes or self.line)

    def __str__(self) -> str:
        if not self:
            return ""
        others = f" and {len(self.nodes) - 1} more" if len(self.nodes) > 1 else ""
        place = f'node "{self.nodes[0]}"{others}' if self.nodes else f"line {self.line}"
        return place + (f" in {self.file}" if self.file else "")

    @staticmethod
    def merge(locations: Iterable[Location]) -> Location:
        known = list(filter(None, locations))
        nodes = tuple(dict.fromkeys(node for location in known for node in location.nodes))
        return replace(known[0], nodes=nodes[:_MOST_NODES]) if known else Location()
