"""Streams and events. The queue is native, so queued work needs nothing of the interpreter."""

from __future__ import annotations

import array
import contextlib
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from types import TracebackType
from typing import NamedTuple, Self

from opweld.errors import Error, Status
from opweld.runtime import abi, process
from opweld.runtime.system import forks, interrupts
from opweld.runtime.workspace import Workspace

_TIMEOUT = 20  # milliseconds: before an idle thread ends, and between checks for Ctrl-C

# Takes a finished job's status, and gives its failure. It keeps alive all that the job uses.
Completion = Callable[[int], BaseException | None]


class _Job(NamedTuple):
    ticket: int
    words: array.array[int]
    complete: Completion
    frame: array.array[int] | None


class Stream:
    """Runs work in order, asynchronously to the thread that submits it.

    As a context manager it synchronises at the end of the block.
    """

    def __init__(self) -> None:
        self._words = array.array("q", [0] * abi.QUEUE_WORDS)
        self._address = self._words.buffer_info()[0]
        self._lock, self._serving = forks.Lock(), forks.Lock()
        self._server: threading.Thread | None = None
        self._jobs: deque[_Job] = deque()
        self._failures: deque[tuple[int, BaseException]] = deque()
        self._last_ticket = 0
        self._workspace = Workspace.none()
        _streams.add(self)

    def synchronize(self) -> None:
        """Wait for all work so far, and raise its first failure. Later work has still run."""
        self._await(self._last_ticket)

    def query(self) -> bool:
        """Whether all work so far is done."""
        return self._is_done(self._last_ticket)

    def record(self) -> Event:
        """An event that is complete once all work so far is."""
        return Event().record(self)

    def wait(self, event: Event) -> None:
        """Hold later work back until the event, as it is recorded now, is complete."""
        if not isinstance(event, Event):
            raise Error(f"a stream waits for an Event, not a {type(event).__name__}")
        other, ticket = event._place
        if other and not other._is_done(ticket):
            self._submit(process.current().follow, (other._address, ticket, 0), other._followed)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if not isinstance(error, KeyboardInterrupt):
            self.synchronize()
            return
        self._interrupt(self._last_ticket)
        with contextlib.suppress(Error):
            self.synchronize()

    def _followed(self, status: int) -> None:
        """The completion of a job that waits for this stream, and so keeps it alive."""

    def _lend(self, size: int) -> Workspace:
        """One workspace serves every run, since they never overlap."""
        self._workspace = workspace = self._workspace.at_least(size)
        return workspace

    def _submit(
        self,
        function: int,
        arguments: tuple[int, int, int],
        complete: Completion,
        frame: array.array[int] | None = None,
    ) -> None:
        runtime, words = process.current(), array.array("q", [0, 0, function, *arguments])
        with self._lock:
            job = _Job(self._last_ticket + 1, words, complete, frame)
            address, _ = words.buffer_info()
            try:
                unserved = runtime.submit(self._address, address)
            finally:  # Ctrl-C may strike as that returns, and the queue now points to the job
                self._last_ticket += 1
                self._jobs.append(job)
            if unserved or not self._is_served():
                self._start_server()
        self._retire()

    def _is_served(self) -> bool:
        return self._server is not None and self._server.is_alive()

    def _start_server(self) -> None:
        # Not a daemon, so that the interpreter finishes the work before it exits.
        self._server = threading.Thread(target=self._serve, name="opweld stream", daemon=False)
        self._server.start()

    def _serve(self) -> None:
        with self._serving:
            process.current().serve(self._address, _TIMEOUT)
        self._retire()

    def _interrupt(self, ticket: int) -> None:
        with self._lock:
            for job in self._jobs:
                if job.ticket <= ticket and job.frame:
                    interrupts.stop(job.frame)

    def _retire(self, ticket: int = 0, timeout: int = 0) -> int:
        """Release finished jobs, and return how many have finished in all."""
        if not self._jobs:
            return self._last_ticket
        done: int = process.current().progress(self._address, ticket, timeout)
        with self._lock:
            while self._jobs and self._jobs[0].ticket <= done:
                job = self._jobs[0]
                try:
                    if failure := job.complete(job.words[abi.Job.STATUS]):
                        self._failures.append((job.ticket, failure))
                finally:  # or after Ctrl-C its outputs would be freed twice
                    self._jobs.popleft()
        return done

    def _is_done(self, ticket: int) -> bool:
        return self._retire() >= ticket

    def _await(self, ticket: int) -> None:
        try:
            while self._retire(ticket, _TIMEOUT) < ticket:
                if not self._is_served():  # Ctrl-C struck before its thread could start
                    self._start_server()
        except KeyboardInterrupt:
            self._interrupt(ticket)
            raise
        with self._lock:
            failures = []
            while self._failures and self._failures[0][0] <= ticket:
                failures.append(self._failures.popleft()[1])
        if failures[1:]:
            failures[0].add_note(f"{len(failures) - 1} later runs on this stream failed too")
        if failures:
            raise failures[0]

    def _forget_parent(self) -> None:
        if self._jobs:
            message = "work that was queued before the fork runs only in the parent"
            self._failures.append((self._jobs[0].ticket, Error(message, Status.RUNTIME_FAULT)))
        self._jobs.clear()
        self._words[:] = array.array("q", [0] * abi.QUEUE_WORDS)
        self._words[abi.Queue.DONE] = self._last_ticket


class Event:
    """A place in a stream's work. One that was never recorded is complete."""

    def __init__(self) -> None:
        self._place: tuple[Stream | None, int] = (None, 0)

    def record(self, stream: Stream) -> Self:
        """Move the event to the end of the stream's work so far."""
        self._place = (checked(stream), stream._last_ticket)
        return self

    def query(self) -> bool:
        stream, ticket = self._place
        return stream is None or stream._is_done(ticket)

    def synchronize(self) -> None:
        """Wait for it, and raise the first failure before it that has not been raised."""
        stream, ticket = self._place
        if stream:
            stream._await(ticket)


def checked(stream: Stream) -> Stream:
    if not isinstance(stream, Stream):
        raise Error(f"the stream must be an opweld.Stream, not a {type(stream).__name__}")
    return stream


def wait_for_work(stream: Stream) -> None:
    """Wait like `synchronize`, but leave the stream's failures for its owner."""
    with Stream() as follower:
        follower.wait(checked(stream).record())


def _after_fork() -> None:
    for stream in _streams:
        stream._forget_parent()


_streams: weakref.WeakSet[Stream] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
