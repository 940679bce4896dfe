"""The queue behind a stream: jobs that one thread runs in order.

A job is a call of `int32_t (*)(int64_t, int64_t, int64_t)`, and is known by its ticket: the count
of jobs up to and including it. `abi` lays both out. The caller provides their memory and the
serving thread, and submits from one thread at a time.

These routines do little but call the system, so they are not worth optimising.
"""

from opweld.dsl.control import leave, repeat_while, when
from opweld.dsl.memory import Ptr
from opweld.dsl.routine import WORDS, Routine, routine
from opweld.dsl.values import Val, val
from opweld.dtypes import boolean, i32, i64
from opweld.runtime.abi import Job, Queue
from opweld.runtime.native.system import Condition

_JOB = Routine("job", [i64, i64, i64], i32)


@routine(WORDS, WORDS, result=i32, optimise=False)
def submit(queue: Ptr, job: Ptr) -> None:
    """Queue a job. Returns 1 if no thread serves the queue, so the caller must start one."""
    cond = Condition(queue + Queue.COND)
    with when(queue[Queue.READY] == 0):
        cond.initialise()
        queue[Queue.READY] = 1
    with cond:
        with when(queue[Queue.FIRST] != 0):
            Ptr.at(queue[Queue.LAST], i64)[Job.NEXT] = job.address
        with when(queue[Queue.FIRST] == 0):
            queue[Queue.FIRST] = job.address
        unserved = queue[Queue.SERVED] == 0
        queue[Queue.LAST], queue[Queue.SERVED] = job.address, 1
        cond.wake()
    leave(unserved.to(i32))


@routine(WORDS, i64, optimise=False)
def serve(queue: Ptr, timeout: Val) -> None:
    """Run jobs, until none has come for `timeout` milliseconds."""
    cond = Condition(queue + Queue.COND)
    with repeat_while(lambda: val(True, boolean)):
        with cond:
            with when(queue[Queue.FIRST] == 0):
                cond.wait(timeout)
            job = Ptr.at(queue[Queue.FIRST], i64)
            queue[Queue.SERVED] = (job.address != 0).to(i64)
            with when(job.address != 0):
                queue[Queue.FIRST] = job[Job.NEXT]
        with when(job.address == 0):
            leave()
        arguments = (job[Job.ARGUMENTS + i] for i in range(3))
        job[Job.STATUS] = _JOB.call_at(job[Job.FUNCTION], *arguments).to(i64)
        with cond:
            queue[Queue.DONE] += 1
            cond.wake()


@routine(WORDS, i64, i64, result=i64, optimise=False)
def progress(queue: Ptr, ticket: Val, timeout: Val) -> None:
    """How many jobs are done, after waiting up to `timeout` milliseconds for one more."""
    with (cond := Condition(queue + Queue.COND)):
        with when((queue[Queue.DONE] < ticket) & (timeout > 0)):
            cond.wait(timeout)
        done = queue[Queue.DONE]
    leave(done)


@routine(WORDS, i64, i64, result=i32, optimise=False)
def follow(queue: Ptr, ticket: Val, _: Val) -> None:
    """A job that waits until another queue has finished the job with this ticket."""
    with (cond := Condition(queue + Queue.COND)), repeat_while(lambda: queue[Queue.DONE] < ticket):
        cond.wait()
    leave(0)
