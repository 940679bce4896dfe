"""The scratch memory of a run: a caller's, or one that is lent."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from opweld.dtypes import Array
from opweld.errors import Error
from opweld.runtime.interop import tensors
from opweld.runtime.system import pages


class Workspace(NamedTuple):
    memory: Array
    address: int
    size: int
    may_move: bool = False  # as a PyTorch tensor does when it is resized

    @staticmethod
    def none() -> Workspace:
        return Workspace(np.empty(0, np.uint8), 0, 0)

    def at_least(self, size: int) -> Workspace:
        if self.size >= size:
            return self
        size = max(size, self.size * 3 // 2)
        memory = pages.allocate("the workspace", size)
        return Workspace(memory, tensors.address_of(memory), size)

    @staticmethod
    def given(buffer: Any, others: Iterable[Any]) -> Workspace:
        """A caller's buffer or tensor, which must not overlap the `others`."""
        may_move = tensors.is_torch(buffer)
        if hasattr(buffer, "__dlpack__"):
            buffer = tensors.as_array(buffer, "the workspace")
        try:
            memory = np.frombuffer(buffer, np.uint8)
        except (TypeError, ValueError, BufferError) as error:
            raise Error(f"the workspace must be a contiguous buffer: {error}") from None
        if not memory.flags.writeable:
            raise Error("the workspace is read-only")
        if any(np.may_share_memory(memory, tensors.as_array(each, "")) for each in others):
            raise Error("the workspace overlaps an input or an output")
        return Workspace(memory, tensors.address_of(memory), len(memory), may_move)
