"""Tensor types and source locations."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from opweld.dtypes import DType
from opweld.ir.sizes import Shape


@dataclass(frozen=True)
class TensorType:
    dtype: DType
    shape: Shape

    def __repr__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Location:
    """The nodes of the user's model that an operation came from."""

    nodes: tuple[str, ...] = ()
    file: str = ""

    def __str__(self) -> str:
        if not self.nodes:
            return ""
        others = f" and {len(self.nodes) - 1} more" if len(self.nodes) > 1 else ""
        return f'node "{self.nodes[0]}"{others}' + (f" in {self.file}" if self.file else "")

    @staticmethod
    def merge(locations: Iterable[Location]) -> Location:
        known = [location for location in locations if location.nodes]
        nodes = dict.fromkeys(node for location in known for node in location.nodes)
        return Location(tuple(nodes), known[0].file if known else "")
