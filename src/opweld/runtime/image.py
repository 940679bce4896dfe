"""A compiled program as plain data, and its file. Loading one needs none of the compiler."""

from __future__ import annotations

import itertools
import json
import os
import struct
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np

from opweld.dtypes import Array
from opweld.runtime import abi
from opweld.runtime.system import pages

T = TypeVar("T")

UNKNOWN_DTYPE = "undefined"  # of an output that the file does not declare, until it is compiled
_MAGIC = b"opweld\x00\x01"  # the last byte is the file format's version
_PREFIX = struct.Struct("<8sQQI")  # magic, header length, data length, checksum of both


@dataclass(frozen=True)
class TensorInfo:
    """A model's input or output. A size that varies is its name in the model, or None.

    The dtype and shape of a sequence are those of its items. Without `is_ranked`, `shape` is empty.
    """

    name: str
    dtype: str
    shape: tuple[int | str | None, ...]
    is_ranked: bool = field(default=True, repr=False)
    is_sequence: bool = field(default=False, repr=False)
    is_optional: bool = field(default=False, repr=False)

    @property
    def is_plain(self) -> bool:
        return self.is_ranked and not (self.is_sequence or self.is_optional)

    def with_names(self, names: Mapping[int, str]) -> TensorInfo:
        """With these names for those of its axes that vary."""
        shape = (n if isinstance(n, int) else names.get(i, n) for i, n in enumerate(self.shape))
        return replace(self, shape=tuple(shape))


@dataclass(frozen=True)
class Description:
    """A model as its caller sees it, whichever of its programs serves the call."""

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    overridable: tuple[TensorInfo, ...] = ()  # constants that a caller may replace
    metadata: Mapping[str, Any] = field(default_factory=dict)
    names_are_hints: bool = False  # whether a call may give two sizes of one name different values
    assumes_sizes: bool = False  # whether some sizes that it takes need a variant


@dataclass(frozen=True)
class Interface:
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    allocated: tuple[bool, ...]  # for each output, whether only the run can size it
    allocates: bool  # whether the run allocates at all
    planned_sizes: int  # how many words of the frame plan keeps sizes in
    report: str
    description: Description | None = None
    needed_value: str = ""  # if this is only a probe, what it finds out
    files: tuple[str, ...] = ()  # others that were read, relative to the model's folder
    listens: bool = False  # whether the run polls for interrupts

    @property
    def output_words(self) -> list[int]:
        """Where in a frame each output starts, and then where the last one ends."""
        lengths = (1 + len(info.shape) for info in self.outputs)
        return list(itertools.accumulate(lengths, initial=abi.HEADER_WORDS))

    @property
    def first_input_word(self) -> int:
        return self.output_words[-1] + self.planned_sizes

    @property
    def frame_words(self) -> int:
        return self.first_input_word + sum(3 + 2 * len(info.shape) for info in self.inputs)


@dataclass(frozen=True)
class Image:
    interface: Interface
    runtime: Sequence[bytes]  # objects that a process links once, for all programs
    objects: Sequence[bytes]
    weights: Sequence[Array]
    functions: Sequence[object] = ()  # Python objects that the code calls; no file can hold them
    has_users_code: bool = False  # if so it is never cached, as no key could track that code

    @property
    def size(self) -> int:
        """The bytes of its code and weights."""
        return sum(map(len, (*self.runtime, *self.objects))) + sum(x.nbytes for x in self.weights)

    def write(self, file: BinaryIO, key: str = "") -> None:
        """Only the same `key` reads it back, so that one image cannot pass for another."""
        parts = [memoryview(code) for code in (*self.runtime, *self.objects)]
        parts += [array.reshape(-1).view(np.uint8).data for array in self.weights]
        counts = [len(self.runtime), len(self.objects)]
        header = json.dumps([asdict(self.interface), counts, list(map(len, parts))]).encode()
        pieces = [piece for p in parts for piece in (p, bytes(-len(p) % abi.ALIGNMENT))]
        checksum = zlib.crc32(key.encode() + header)
        for piece in pieces:
            checksum = zlib.crc32(piece, checksum)
        file.write(_PREFIX.pack(_MAGIC, len(header), sum(map(len, pieces)), checksum) + header)
        file.writelines(pieces)

    @staticmethod
    def from_file(path: Path) -> Image | None:
        """The image that was written with the file's stem as its key. It may raise `OSError`."""
        with path.open("rb") as file:
            return Image.read(file, os.fstat(file.fileno()).st_size, path.stem)

    @staticmethod
    def read(file: BinaryIO, size: int, key: str = "") -> Image | None:
        """The image in a file of `size` bytes, or None if that is damaged or of another version."""
        if size < _PREFIX.size:
            return None
        magic, header_length, data_length, checksum = _PREFIX.unpack(file.read(_PREFIX.size))
        if magic != _MAGIC or size != _PREFIX.size + header_length + data_length:
            return None
        header, data = file.read(header_length), pages.allocate("the model", data_length)
        file.readinto(data.data)  # type: ignore[attr-defined]
        if zlib.crc32(data.data, zlib.crc32(key.encode() + header)) != checksum:
            return None
        fields, (runtime, objects), lengths = json.loads(header)
        if fields.get("description"):
            fields["description"] = _restored(Description, fields["description"])
        parts = suballocate(lengths, data)
        code = [part.tobytes() for part in parts[: runtime + objects]]
        return Image(
            _restored(Interface, fields), code[:runtime], code[runtime:], parts[runtime + objects :]
        )


def _restored(kind: type[T], fields: dict[str, Any]) -> T:
    def restored(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(_restored(TensorInfo, x) if isinstance(x, dict) else x for x in value)
        return value

    return kind(**{name: restored(value) for name, value in fields.items()})


def suballocate(lengths: Sequence[int], memory: Array | None = None) -> list[Array]:
    """Aligned pieces of one block of memory, so that small ones can share huge pages."""
    starts = list(itertools.accumulate((n + -n % abi.ALIGNMENT for n in lengths), initial=0))
    memory = pages.allocate("the model", starts[-1]) if memory is None else memory
    return [memory[start : start + n] for start, n in zip(starts, lengths, strict=False)]
