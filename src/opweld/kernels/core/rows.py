"""A matrix in raw memory, as kernels keep one in scratch."""

from typing import NamedTuple

from opweld.backend.target import MOST_ROWS
from opweld.dsl.memory import Ptr
from opweld.dsl.values import Int, Val, lane_numbers, val


class Rows(NamedTuple):
    """Rows of contiguous elements. `pitch` is the row stride (BLAS's leading dimension)."""

    first: Ptr
    pitch: Int

    def row(self, i: Int) -> Ptr:
        return self.first + val(i) * self.pitch

    def from_column(self, j: Int) -> "Rows":
        return Rows(self.first + j, self.pitch)

    @property
    def addresses(self) -> Val:
        return self.first.address + lane_numbers(MOST_ROWS) * (
            val(self.pitch) * self.first.dtype.bytes
        )
