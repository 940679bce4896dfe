"""Streams for C, on the same queue as Python's. A stream has a thread only while it has work."""

from opweld.dsl.control import leave, repeat_while, when
from opweld.dsl.memory import Ptr
from opweld.dsl.record import Record, Word
from opweld.dsl.routine import WORDS, routine
from opweld.dsl.values import Val, Var, val
from opweld.dtypes import boolean, i32, i64
from opweld.export.errors import ERROR_BYTES, last_error, require, require_memory, require_non_null
from opweld.export.executors import Executor, execute, release_executor
from opweld.export.functions import STREAM, Function, Parameter
from opweld.runtime import abi
from opweld.runtime.native import queue, system

_LAYOUT = int.from_bytes(b"stream\x00\x01")  # exports can share a stream only if this matches
_IDLE_TIMEOUT = 20  # milliseconds, before an idle thread ends
_JOB_STREAM = abi.Job.ARGUMENTS + 3


class Stream(Record):
    """In memory: these fields, their lock, the queue, and the first error's message."""

    layout = Word()
    thread = Word()
    tickets = Word()
    failure = Word()
    last_job = Word()  # freed late, because the queue writes to a job after it returns

    def __init__(self, words: Ptr) -> None:
        super().__init__(words)
        self.lock = system.Condition(words + Stream.size_in_words())
        self.queue = self.lock.mutex + abi.COND_WORDS
        self.text = self.queue + abi.QUEUE_WORDS

    def require_same_layout(self) -> None:
        require(self.layout == _LAYOUT, "the stream is from an export of another version")


@routine(WORDS, WORDS, i64, result=i32)
def run_job(job: Ptr, executor: Ptr, workspace: Val) -> None:
    stream = Stream(Ptr.at(job[_JOB_STREAM], i64))
    system.free(stream.last_job)
    stream.last_job = job.address
    with (
        when((status := execute(executor, workspace)) != 0),
        stream.lock,
        when(stream.failure == 0),
    ):
        stream.failure = status.to(i64)
        system.copy(stream.text, last_error(), ERROR_BYTES)
    release_executor(executor)
    leave(status)


@routine(WORDS, result=i32)
def serve_stream(words: Ptr) -> None:
    queue.serve(Stream(words).queue, _IDLE_TIMEOUT)
    leave(0)


@routine(WORDS, WORDS, i64, result=i32)
def enqueue(words: Ptr, executor: Ptr, workspace: Val) -> None:
    stream, lacks_thread = Stream(words), Var(val(False, boolean))
    stream.require_same_layout()
    job = require_memory(system.allocate(8 * (_JOB_STREAM + 1)))
    job[abi.Job.NEXT], job[abi.Job.FUNCTION] = 0, run_job.address
    for i, word in enumerate((job.address, executor.address, workspace, words.address)):
        job[abi.Job.ARGUMENTS + i] = word
    Executor(executor).add_references(1)
    with stream.lock:
        stream.tickets += 1
        with when(queue.submit(stream.queue, job) != 0):
            system.join_thread(stream.thread)
            stream.thread = system.start_thread(serve_stream, words)
            lacks_thread.set(stream.thread == 0)
    with when(lacks_thread):
        queue.serve(stream.queue, 0)
    leave(0)


@routine(WORDS, result=i32)
def synchronise(words: Ptr) -> None:
    require_non_null(words, "the stream")
    stream = Stream(words)
    stream.require_same_layout()
    with stream.lock:
        ticket = stream.tickets
    with (
        when(ticket > 0),
        repeat_while(lambda: queue.progress(stream.queue, ticket, 1000) < ticket),
    ):
        pass
    with stream.lock:
        status, stream.failure = stream.failure, 0
        with when(status != 0):
            system.copy(last_error(), stream.text, ERROR_BYTES)
    leave(status.to(i32))


def _create(place: Ptr) -> None:
    require_non_null(place, "the place for the stream")
    count = Stream.size_in_words() + abi.COND_WORDS + abi.QUEUE_WORDS + ERROR_BYTES // 8
    stream = Stream(require_memory(system.call("calloc", count, 8, result=i64)))
    stream.layout, place[0] = _LAYOUT, stream.words.address
    stream.lock.initialise()
    leave(0)


def _destroy(words: Ptr) -> None:
    with when(words.address == 0):
        leave(0)
    stream = Stream(words)
    stream.require_same_layout()
    status = synchronise(words)
    with when(stream.thread != 0), (cond := system.Condition(stream.queue + abi.Queue.COND)):
        cond.wake()
    system.join_thread(stream.thread)
    system.free(stream.last_job)
    system.free(words.address)
    leave(status)


_STREAM = [Parameter(STREAM, "stream")]
FUNCTIONS = (
    Function(
        "CreateStream",
        "A stream runs its work in order, on a thread of its own. Exports may share one.",
        [Parameter(STREAM + "*", "stream")],
        _create,
    ),
    Function(
        "SynchronizeStream",
        "Wait for all work so far, and give its first failure. Later work has still run.",
        _STREAM,
        lambda stream: leave(synchronise(stream)),
    ),
    Function("DestroyStream", "Synchronise a stream, and free it.", _STREAM, _destroy),
)
