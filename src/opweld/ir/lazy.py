"""Constants whose elements are not in memory, so that compiling holds few weights at a time."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from opweld.dtypes import Array
from opweld.errors import Error, reading_file


@dataclass(frozen=True, eq=False)
class LazyArray(ABC):
    """`np.asarray` gives its elements."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @abstractmethod
    def __array__(self, dtype: object = None, copy: object = None) -> Array: ...


@dataclass(frozen=True, eq=False)
class FileArray(LazyArray):
    """It is read each time, and not mapped: truncating the file would then kill the process."""

    path: Path
    offset: int
    per_byte: int = 1  # narrow elements, lowest first. In memory, each has a byte to itself

    def __array__(self, dtype: object = None, copy: object = None) -> Array:
        self.read_into(data := np.empty(self.nbytes, np.uint8))
        return data.view(self.dtype).reshape(self.shape)

    def pieces(self, most: int) -> Iterator[Array]:
        """Its bytes, a few at a time, in one reused buffer."""
        buffer = np.empty(min(most, self.nbytes), np.uint8)
        for start in range(0, self.nbytes, most):
            piece = buffer[: self.nbytes - start]
            offset = self.offset + start // self.per_byte
            part = replace(self, dtype=piece.dtype, shape=piece.shape, offset=offset)
            part.read_into(piece)
            yield piece

    def read_into(self, place: Array) -> None:
        each, bits = self.per_byte, 8 // self.per_byte
        stored = place if each == 1 else np.empty(-(-self.nbytes // each), np.uint8)
        with reading_file(self.path), self.path.open("rb") as file:
            file.seek(self.offset)
            if file.readinto(stored.data) != -(-self.nbytes // each):
                raise Error(f"{self.path} has been cut short")
        for i in range(each) if each > 1 else ():
            part = place[i::each]
            np.bitwise_and(stored[: len(part)] >> bits * i, (1 << bits) - 1, part)
