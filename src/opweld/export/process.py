"""An export's global state: its thread pool, its weights and the machine's core count."""

from opweld.backend.target import Target
from opweld.dsl import features
from opweld.dsl.control import leave, when
from opweld.dsl.memory import Ptr, variable
from opweld.dsl.record import Record, Word
from opweld.dsl.routine import Routine, routine
from opweld.dsl.values import Val, where
from opweld.dtypes import i32, i64
from opweld.errors import Status
from opweld.export.errors import NUMBER, fail, require
from opweld.export.functions import Function, Parameter
from opweld.runtime import abi
from opweld.runtime.native import cores, system


class State(Record):
    default_threads = Word()  # 0 until the CPU's features have been checked
    requested_threads = Word()
    cores = Word()
    weights = Word()  # the allocation that holds them, or 0
    priming = Word()
    runs = Word()  # counted for a model that draws random numbers


def state() -> State:
    return State(variable("opweld_state", 8 * State.size_in_words()).of(i64))


def pool() -> Ptr:
    return variable("opweld_pool", abi.POOL_BYTES).of(i64)


def thread_count() -> Val:
    chosen = state().requested_threads
    return where(chosen > 0, chosen, state().default_threads)


@routine()
def reset_pool() -> None:
    system.clear(pool(), abi.POOL_BYTES)


def initialiser(target: Target, *, allocates: bool) -> Routine:
    """A routine that checks the CPU once. Call it before any code compiled for the target."""

    def start() -> None:
        with when(state().default_threads == 0):
            for name, is_lacking in features.lacking(target):
                with when(is_lacking):
                    message = f"this CPU lacks {name}; export for an older one, with --target"
                    fail(Status.NO_KERNEL, message)
            system.in_forked_child(reset_pool)
            if allocates:  # stored in the state, or LLVM would remove the malloc and free
                state().priming = system.allocate(abi.PRIMING_BLOCK)
                system.free(state().priming)
            state().filled(cores=cores.usable_cores(), default_threads=cores.default_threads())
        leave(0)

    return Routine("opweld_start", [], i32, start)


def _set_threads(count: Val) -> None:
    message = f"the count of threads must be from 0 to {abi.MOST_THREADS}, not {NUMBER}"
    require((count >= 0) & (count <= abi.MOST_THREADS), message, count.to(i64))
    state().requested_threads = count.to(i64)
    leave(0)


SET_THREADS = Function(
    "SetThreads",
    "How many threads later plans may use. 0 is the default: one for each core.",
    [Parameter("int32_t", "count")],
    _set_threads,
)
