"""The weights file, and the code that loads it.

Version 1: the magic, a little-endian uint64 with the length of the data, the data's SHA-256, zeros
to 64 bytes, and the data. The object file holds each weight's offset and the data's checksum.
"""

import hashlib
import itertools
import struct
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import numpy as np

from opweld.dsl.control import leave, loop, when
from opweld.dsl.memory import Ptr, stack, variable, words
from opweld.dsl.routine import BYTES, Routine
from opweld.dsl.values import Val, Var
from opweld.dtypes import Array, i32, i64, u8
from opweld.errors import Status
from opweld.export import process
from opweld.export.errors import check_status, fail, require, require_memory, require_non_null
from opweld.export.functions import NOTHING, TEXT, Function, Parameter
from opweld.runtime import abi
from opweld.runtime.native import pool, system

_MAGIC = b"opweldw\x01"  # the last byte is the format's version
_HEADER = struct.Struct("<8sQ32s16x")
_CHUNK_WORDS = 1 << 20


class Weights:
    def __init__(self, programs: Sequence[Sequence[Array]]) -> None:
        arrays = itertools.chain.from_iterable(programs)
        self._first_indices = list(itertools.accumulate(map(len, programs), initial=0))
        self._arrays = [np.ascontiguousarray(x).reshape(-1).view(np.uint8) for x in arrays]
        padded = (len(x) + -len(x) % abi.ALIGNMENT for x in self._arrays)
        *self._starts, self.size = itertools.accumulate(padded, initial=0)
        digest, total, running = hashlib.sha256(), 0, 0
        for chunk in self._chunks():
            digest.update(chunk.data)
            sums = np.cumsum(chunk)
            running += len(chunk) * total + int(sums.sum())
            total += int(sums[-1])
        self._header = _HEADER.pack(_MAGIC, self.size, digest.digest())
        self._checksum = [(each + 2**63) % 2**64 - 2**63 for each in (total, running)]  # Fletcher's

    def _chunks(self) -> Iterator[Array]:
        for array in self._arrays:
            for start in range(0, len(array), 8 * _CHUNK_WORDS):
                chunk = array[start : start + 8 * _CHUNK_WORDS]
                yield np.pad(chunk, (0, -len(chunk) % abi.ALIGNMENT)).view("<u8")

    def write(self, file: BinaryIO) -> None:
        file.write(self._header)
        file.writelines(chunk.data for chunk in self._chunks())

    def table(self, program: int = 0) -> Ptr:
        """The table of that program's weights' addresses, which loading fills in."""
        whole = variable("opweld_weights", 8 * (len(self._starts) + 1)).of(i64)
        return whole + self._first_indices[program]

    def require_loaded(self) -> None:
        if self.size:
            with when(process.state().weights == 0):
                fail(Status.MISSING_ARGUMENT, "the weights are not loaded")

    def functions(self, start: Routine) -> list[Function]:
        read = Routine("opweld_read_weights", [i64, BYTES, BYTES], i32, self._read)

        def load(path: Ptr) -> None:
            check_status(start())
            require_non_null(path, "the path")
            memory = require_memory(system.allocate(self.size + abi.ALIGNMENT)).address
            data = Ptr.at(memory + (-memory & abi.ALIGNMENT - 1))
            system.prefer_huge_pages(data, self.size)
            status = read(file := system.open_file(path), path, data)
            with when(file != 0):
                system.close_file(file)
            with when((status != 0) | (process.state().weights != 0)):
                system.free(memory)
                leave(status)
            starts = words(self._starts or [0])
            with loop(len(self._starts)) as i:
                self.table()[i] = data.address + starts[i]
            process.state().weights = memory
            leave(0)

        def unload() -> None:
            pool.join_workers(process.pool())
            system.free(process.state().weights)
            process.state().weights = 0

        when_ = "before the first plan" if self.size else "which is optional, as there are none"
        return [
            Function(
                "LoadWeights", f"Read {{0}}.weights, {when_}.", [Parameter(TEXT, "path")], load
            ),
            Function(
                "Unload",
                "Free the weights and end the worker threads. No run may be under way or queued.",
                [],
                unload,
                NOTHING,
            ),
        ]

    def _read(self, file: Val, path: Ptr, data: Ptr) -> None:
        require(file != 0, " cannot be opened", prefix=path)
        header, expected = stack(i64, _HEADER.size // 8), np.frombuffer(self._header, "<i8")
        header[0] = 0
        has_header = system.read_file(file, header.of(u8), _HEADER.size) == _HEADER.size
        is_ours = (header[0] ^ int(expected[0])) << 8 == 0  # whatever the version
        require(is_ours, " is not a file of exported weights", prefix=path)
        require(has_header, " is cut short", prefix=path)
        for i, word in enumerate(expected.tolist()):
            require(header[i] == word, " holds the weights of another export", prefix=path)
        require(system.read_file(file, data, self.size) == self.size, " is cut short", prefix=path)
        total, running = Var(0), Var(0)
        with loop(self.size // 8) as index:
            total.set(total + data.of(i64)[index])
            running.set(running + total)
        is_whole = (total == self._checksum[0]) & (running == self._checksum[1])
        require(is_whole, " is damaged: its checksum is wrong", prefix=path)
        leave(0)
