"""A program that times its own kernels. An ordinary program has none of this code."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from opweld.compiler.bands.chains import Chain
from opweld.compiler.diagnostics import flops
from opweld.compiler.diagnostics.report import kernel_name
from opweld.compiler.host.frame import byte_count
from opweld.compiler.memory import MemoryPlan, byte_factors
from opweld.dsl.control import when
from opweld.dsl.memory import Ptr
from opweld.dsl.routine import Routine
from opweld.dsl.values import Int, Val, val
from opweld.dtypes import i64
from opweld.ir import Location, Operation, Value
from opweld.runtime.native import system
from opweld.runtime.native.pool import KERNEL

_MOST_EVENTS, _EVENT_WORDS = 1 << 20, 6
_COUNT, _KERNEL = range(2)  # the words of the first row, which holds no event
_TASK = -1  # in place of a site's number


class Site(NamedTuple):
    """A place in the program that launches a kernel, and the model's nodes that it came from."""

    name: str
    type: str
    nodes: tuple[str, ...]
    kernel: str  # its identity
    tunables: tuple[str, ...]


class Task(NamedTuple):
    """One thread's part of a launch. Times are in nanoseconds."""

    start: int
    end: int
    thread: int


class Event(NamedTuple):
    """One launch. `workspace` is the bytes of the buffers that are alive during it."""

    site: int
    tasks: list[Task]
    start: int
    end: int
    multiply_adds: int
    bytes_moved: int
    workspace: int


class Tracer:
    """The log of the programs that are compiled with it. They must run one call at a time."""

    def __init__(self) -> None:
        self.sites: list[Site] = []
        self._rows = np.zeros((1 + _MOST_EVENTS, _EVENT_WORDS), np.int64)
        self._timed = Routine("opweld_timed", KERNEL.parameters, body=self._time_task)

    @property
    def is_full(self) -> bool:
        return bool(self._rows[0, _COUNT] > _MOST_EVENTS)

    def take(self) -> list[Event]:
        """The events since the last call of this method."""
        events, tasks = [], list[Task]()
        for site, *figures in self._rows[1 : 1 + self._rows[0, _COUNT]].tolist():
            if site == _TASK:
                tasks.append(Task(*figures[:3]))
            else:
                events.append(Event(site, tasks, *figures))
                tasks = []
        self._rows[0, _COUNT] = 0
        return events

    @property
    def _words(self) -> Ptr:
        return Ptr.at(self._rows.ctypes.data, i64)

    def _log(self, *figures: Int) -> None:
        row = (self._words + _COUNT).atomic("add", 1) + 1
        with when(row <= _MOST_EVENTS):
            for i, figure in enumerate(figures):
                self._words[row * _EVENT_WORDS + i] = figure

    def _time_task(self, *arguments: Val | Ptr) -> None:
        start = system.nanoseconds()
        KERNEL.call_at(self._words[_KERNEL], *arguments)
        self._log(_TASK, start, system.nanoseconds(), system.thread_identity())

    @contextmanager
    def launching(
        self, op: Operation | Chain, memory: MemoryPlan, alive: list[Value]
    ) -> Iterator[Val]:
        """Emit the timing of a launch. It gives the address to call in place of the kernel's."""
        schedule = memory.schedule
        launch = schedule.launch(op)
        self._words[_KERNEL] = launch.routine.address
        start = system.nanoseconds()
        yield self._timed.address
        end = system.nanoseconds()
        buffers = [schedule.scratch_factors(op), *map(byte_factors, alive)]
        if isinstance(op, Chain):
            ops, moved = op.ops, op.bytes_moved
        else:
            ops, moved = [op], flops.bytes_moved(op, schedule.layouts(op))
        multiply_adds = sum((val(flops.multiply_adds(each)) for each in ops), val(0))
        in_use = sum(map(byte_count, buffers), val(0))
        self._log(len(self.sites), start, end, multiply_adds, moved, in_use)
        self.sites.append(
            Site(
                kernel_name(op),
                ", ".join(str(result.type) for result in ops[-1].results),
                Location.merge(each.location for each in ops).nodes,
                launch.identity,
                launch.tunables,
            )
        )
