"""Polling for interrupts in the host program, so that an endless loop can be stopped."""

from opweld.compiler.host.frame import Frame, template
from opweld.dsl.control import when
from opweld.dsl.routine import Routine
from opweld.dsl.values import Var, where
from opweld.dtypes import i32
from opweld.errors import Status
from opweld.ir import Operation
from opweld.runtime.abi import Word
from opweld.runtime.native import system

_POLL = Routine("poll", [], i32)
_PERIOD = 50_000_000  # nanoseconds between polls, each of which may wait for the GIL
_BRIEF, _BRIEF_TRIPS = 100_000, 32  # if iterations are this quick, read the clock less often


class Interrupts:
    """Make it at the start of a routine. All of the routine's loops then share its clock."""

    def __init__(self, frame: Frame) -> None:
        self._frame, self._function = frame, frame.words + Word.INTERRUPT
        self._trips_left, self._looked, self._polled = Var(0), Var(0), Var(0)

    def poll(self, op: Operation) -> None:
        function = self._function.atomic_load()
        with when(function != 0):
            stop, message = _POLL.call_at(function) != 0, template(op, "the run was interrupted")
            self._frame.fail_if(stop, Status.RUNTIME_FAULT, message)

    def after_trip(self, loop: Operation) -> None:
        self._trips_left.set(self._trips_left - 1)
        with when(self._trips_left <= 0), when(self._function.atomic_load() != 0):
            now = system.nanoseconds()
            self._trips_left.set(where(abs(now - self._looked) < _BRIEF, _BRIEF_TRIPS, 1))
            self._looked.set(now)
            self._polled.set(where(self._polled == 0, now, self._polled))
            with when(abs(now - self._polled) > _PERIOD):
                self._polled.set(now)
                self.poll(loop)
