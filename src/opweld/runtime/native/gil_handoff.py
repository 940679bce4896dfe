"""GIL handoff between threads that each make many short runs.

A thread that finds the GIL taken goes to sleep, and waking it takes longer than a short run. So
when a run ends while another caller seems to hold the GIL, it spins briefly before it returns, in
the hope that the other caller starts its next run and releases the GIL.

The GIL's state is private, so we assume that it is held from any run's end to the next run's start.
"""

from opweld.dsl.control import leave, repeat_while, when
from opweld.dsl.memory import Ptr, pause
from opweld.dsl.routine import WORDS, Routine, routine
from opweld.dsl.values import Val, Var
from opweld.dtypes import i32, i64
from opweld.runtime import abi
from opweld.runtime.native import system
from opweld.runtime.native.pool import LAST_RETURN

_RUN = Routine("run", [WORDS, i64, i64], i32)
_SPIN_TIME = 100_000  # nanoseconds: about twice what it costs to sleep and be woken


@routine(i64, WORDS, i64, i64, result=i32)
def run_with_handoff(run: Val, frame: Ptr, workspace: Val, size: Val) -> None:
    last_return = Ptr.at(frame[abi.Word.POOL], i64) + LAST_RETURN
    last_return.atomic("xchg", 0)
    status = _RUN.call_at(run, frame, workspace, size)
    ended = system.nanoseconds()
    now = Var(ended)

    def is_recent(time: Val) -> Val:
        return abs(now - time) < _SPIN_TIME  # the clock may be set back

    with repeat_while(lambda: is_recent(ended)):
        other = last_return.atomic_load()
        with when(~is_recent(other)), when(last_return.compare_swap(other, now.get())):
            leave(status)
        pause()
        now.set(system.nanoseconds())
    leave(status)
