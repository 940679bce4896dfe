"""Reading `.pdiparams`: unnamed tensors, stored in the order of the parameters' sorted names."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np
from google.protobuf.message import DecodeError

from opweld.dtypes import Array
from opweld.errors import Error, NotAModel, reading_file
from opweld.formats.files import data_file
from opweld.formats.paddle.messages import decoded
from opweld.formats.paddle.program import Declared, dtype_of
from opweld.formats.paddle_paths import weights_file

_PICKLE = b"\x80"


def read_weights(graph: Path, parameters: Mapping[str, Declared]) -> dict[str, Array]:
    path = weights_file(graph)
    with reading_file(path), data_file(graph, path.name).open("rb") as file:
        if file.peek(1).startswith(_PICKLE):
            raise NotAModel(f"{path.name} is a pickled training checkpoint, not model weights")
        reader = _Reader(file, path.name)
        weights = {name: reader.tensor(name, parameters[name]) for name in sorted(parameters)}
    if reader.left:
        raise Error(
            f"{path.name} does not match the graph: {reader.left:,} bytes follow "
            f"its {len(parameters)} parameters"
        )
    return weights


class _Reader:
    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file, self._name, self._parameter = file, name, ""
        self.left = os.fstat(file.fileno()).st_size

    def tensor(self, parameter: str, declared: Declared) -> Array:
        self._parameter = parameter
        self._version()
        for _ in range(self._integer(8)):  # the offsets of ragged rows, which weights never use
            self._take(self._integer(8))
        self._version()
        try:
            header = decoded("Tensor", self._take(self._integer(4)))
        except DecodeError:
            raise self._damaged() from None
        found = Declared(dtype_of(header.dtype), tuple(header.shape))
        if found != declared or min(found.shape, default=0) < 0:
            raise Error(
                f'{self._name} does not match the graph: "{parameter}" is declared '
                f"{declared}, and the file has {found}"
            )
        data = self._take(math.prod(found.shape) * found.dtype.bytes)
        try:
            return np.frombuffer(data, found.dtype.numpy).reshape(found.shape)
        except ValueError:  # an empty tensor whose other sizes no array could have
            raise self._damaged() from None

    def _take(self, count: int) -> bytes:
        if count > self.left:
            raise Error(
                f'{self._name} is cut short, or is another model\'s: it ends at "{self._parameter}"'
            )
        self.left -= count
        return self._file.read(count)

    def _integer(self, width: int) -> int:
        return int.from_bytes(self._take(width), "little")

    def _version(self) -> None:
        if self._integer(4):
            raise self._damaged()

    def _damaged(self) -> Error:
        return NotAModel(
            f'{self._name} is not a Paddle weights file, or is damaged at "{self._parameter}"'
        )
