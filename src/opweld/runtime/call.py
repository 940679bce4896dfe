"""A planned call of a program: what the executors of models and of operators share."""

from __future__ import annotations

import array
import ctypes
from collections.abc import Sequence
from typing import Any

from opweld.errors import Error, Status
from opweld.runtime import abi, callbacks, streams
from opweld.runtime.interop.tensors import Pin
from opweld.runtime.program import Program
from opweld.runtime.system import forks, interrupts
from opweld.runtime.workspace import Workspace

_WORKSPACE_SIZE = int(abi.Word.WORKSPACE_SIZE)


class Call:
    """`tensors` are those that the frame points into. `pins` keep PyTorch's ones alive."""

    def __init__(
        self, program: Program, frame: array.array[int], tensors: Sequence[Any], pins: Sequence[Pin]
    ) -> None:
        self._program, self._lock = program, forks.Lock()
        self._bind(frame, tensors, pins)
        self.workspace_size: int = frame[_WORKSPACE_SIZE]

    def _bind(self, frame: array.array[int], tensors: Sequence[Any], pins: Sequence[Pin]) -> None:
        self._pins = pins
        self._frame, self._tensors = frame, tensors
        self._checked: tuple[Any, Workspace | None] = (None, None)

    def _execute(self, workspace: Any, stream: streams.Stream | None) -> None:
        last, given = self._checked
        if workspace is not last or (given and given.may_move):
            given = None if workspace is None else Workspace.given(workspace, self._tensors)
            self._checked = (workspace, given)
        for pin in self._pins:
            pin.before_run()
        if stream is not None and not (given and given.size < self.workspace_size):
            self._enqueue(given, streams.checked(stream))
            return
        with self._lock:
            if given is None:
                run_with_lent_workspace(self._program, self._frame)
            else:
                _run(self._program, self._frame, given)
            self._collect(self._frame)

    def _enqueue(self, given: Workspace | None, stream: streams.Stream) -> None:
        with self._lock:
            frame, tensors = self._frame[:], (self._tensors, self._pins)  # before any rebinding
        workspace = given or stream._lend(self.workspace_size)

        def complete(status: int, keep: object = (tensors, workspace)) -> BaseException | None:
            if status:
                return failure(self._program, frame, status)
            self._collect(frame)
            return None

        arguments = (frame.buffer_info()[0], workspace.address, workspace.size)
        stream._submit(self._program.run_address, arguments, complete, frame)

    def _collect(self, frame: array.array[int]) -> None:
        """Collect the outputs that a successful run allocated."""


def _run(program: Program, frame: array.array[int], workspace: Workspace) -> None:
    arguments = program.run_address, frame.buffer_info()[0], workspace.address, workspace.size
    if program.interface.listens:
        status = interrupts.interruptible(program.runtime.run, frame, *arguments)
    else:
        status = program.runtime.run(*arguments)
    if status:
        raise failure(program, frame, status)


def run_with_lent_workspace(program: Program, frame: array.array[int]) -> None:
    spare = program.spare_workspaces
    try:
        lent = spare.pop()
    except IndexError:
        lent = Workspace.none()
    try:
        if lent.size < frame[_WORKSPACE_SIZE]:
            lent = lent.at_least(frame[_WORKSPACE_SIZE])
        _run(program, frame, lent)
    finally:
        spare.append(lent)


def planned(program: Program, frame: array.array[int]) -> array.array[int]:
    if status := program.plan(frame.buffer_info()[0]):
        raise failure(program, frame, status)
    return frame


def failure(program: Program, frame: array.array[int], status: int) -> BaseException:
    address, text = frame.buffer_info()[0], ctypes.create_string_buffer(4096)
    program.runtime.describe(address, text, len(text))
    headline, newline, place = text.value.decode(errors="replace").partition("\n")
    cause = callbacks.take_failure(address)
    if cause and not isinstance(cause, Exception):
        return cause  # such as KeyboardInterrupt
    error = Error(headline + (f": {cause!r}" if cause else "") + newline + place, Status(status))
    error.__cause__ = cause
    return error
