"""A planned call from C: a frame, and where each output goes.

An output that the program cannot write in place, because of its strides or because it overlaps an
input, is *staged*: computed in the end of the workspace, and copied when the run has succeeded.
"""

from opweld.dsl.control import leave, loop, when
from opweld.dsl.memory import Ptr
from opweld.dsl.record import Record, Word
from opweld.dsl.routine import BYTES, WORDS, Routine, routine
from opweld.dsl.values import Int, Val, maximum, val
from opweld.dtypes import i32, i64
from opweld.export import process
from opweld.export.errors import DTYPE, NUMBER, check_status, require
from opweld.export.tensors import Tensor, read_tensor, scatter
from opweld.runtime import abi
from opweld.runtime.native import system

# The offsets of outputs that are not staged: the caller's tensor is used, or the run allocates one.
IN_PLACE, ALLOCATED = -1, -2
RUN = Routine("run", [WORDS, BYTES, i64], i32)
_CHECK_PROBES = Routine("check_probes", [WORDS, i64], i32)


class Output(Record):
    slot = Word()  # the index of the frame's word that holds its address
    offset = Word()  # in the workspace, if it is staged

    @property
    def tensor(self) -> Tensor:
        return Tensor(self.words + Output.size_in_words())


_OUTPUT_WORDS = Output.size_in_words() + Tensor.WORDS


class Executor(Record):
    """In memory: these fields, the outputs, the frame, and scalars that the frame points to."""

    owner = Word()
    references = Word()  # one for the caller, and one for each queued run
    run = Word()
    workspace_size = Word()
    outputs = Word()
    run_number = Word()  # the address of the random generator's run counter, or 0
    check_probes = Word()  # the routine that checks the variant's probes, or 0

    @staticmethod
    def new(outputs: int, more_words: int) -> Val:
        size = Executor.size_in_words() + outputs * _OUTPUT_WORDS + more_words
        with when((address := system.call("calloc", size, 8, result=i64)) != 0):
            owner = process.state().words.address
            Executor(Ptr.at(address, i64)).filled(owner=owner, references=1, outputs=outputs)
        return address

    def output(self, index: Int) -> Output:
        return Output(self.words + (val(index) * _OUTPUT_WORDS + Executor.size_in_words()))

    @property
    def frame(self) -> Ptr:
        return self.output(self.outputs).words

    def plan(self, suffix: str, weights: Ptr) -> None:
        """Plan the program with this suffix. The frame must already hold the inputs."""
        self.run = Routine(abi.RUN + suffix, RUN.parameters, i32).address
        self.plan_frame(self.frame, suffix, weights)

    def plan_frame(self, frame: Ptr, suffix: str, weights: Ptr) -> None:
        """Plan this executor's frame, or that of a probe that shares its workspace."""
        frame[abi.Word.THREADS] = process.thread_count()
        frame[abi.Word.CORES] = process.state().cores
        frame[abi.Word.POOL], frame[abi.Word.WEIGHTS] = process.pool().address, weights.address
        check_status(Routine(abi.PLAN + suffix, [WORDS], i32)(frame), frame)
        self.workspace_size = maximum(self.workspace_size, frame[abi.Word.WORKSPACE_SIZE])

    def require_same_export(self) -> None:
        require(self.owner == process.state().words.address, "the executor is another export's")

    def add_references(self, change: int) -> Val:
        return self.pointer_to("references").atomic("add", change) + change


@routine(WORDS, WORDS, BYTES, WORDS, i64, result=i32)
def bind_output(words: Ptr, given: Ptr, name: Ptr, inputs: Ptr, count: Val) -> None:
    """Use the caller's tensor as an output, if it has the result's dtype and shape."""
    output, found = Output(words), Tensor.uninitialised()
    wanted = output.tensor
    check_status(read_tensor(given, name, found.words))
    message = f" has dtype {DTYPE}, but the result has {DTYPE}"
    require(found.code == wanted.code, message, found.code, wanted.code, prefix=name)
    message = f" has rank {NUMBER}, but the result has {NUMBER}"
    require(found.rank == wanted.rank, message, found.rank, wanted.rank, prefix=name)
    with loop(found.rank) as axis:
        size, right = found.sizes[axis], wanted.sizes[axis]
        message = f" has size {NUMBER} on axis {NUMBER}, but the result has {NUMBER}"
        require(size == right, message, size, axis, right, prefix=name)
        moves = (size == 1) | (found.strides[axis] != 0) | (found.byte_count() == 0)
        require(moves, f" repeats elements on axis {NUMBER}", axis, prefix=name)
    wanted.copy_from(found)
    with loop(count) as i, when(found.may_overlap(Tensor(inputs)[i])):
        output.offset = 0
    leave(0)


@routine(WORDS)
def lay_out_workspace(words: Ptr) -> None:
    executor = Executor(words)
    with loop(executor.outputs) as i:
        output = executor.output(i)
        with when(output.offset == IN_PLACE):
            executor.frame[output.slot] = output.tensor.address
        with when(output.offset >= 0):
            output.offset = executor.workspace_size
            executor.workspace_size += output.tensor.byte_count() + abi.ALIGNMENT


def _free_outputs(executor: Executor) -> None:
    with loop(executor.outputs) as i, when((output := executor.output(i)).offset == ALLOCATED):
        system.free(executor.frame[output.slot])
        executor.frame[output.slot] = 0


@routine(WORDS, i64, result=i32)
def execute(words: Ptr, workspace: Val) -> None:
    executor = Executor(words)
    frame = executor.frame
    _free_outputs(executor)
    with loop(executor.outputs) as i, when((output := executor.output(i)).offset >= 0):
        frame[output.slot] = workspace + output.offset + abi.ALIGNMENT - 1 & -abi.ALIGNMENT
    with when(executor.run_number != 0):
        runs = process.state().pointer_to("runs")
        Ptr.at(executor.run_number, i64)[0] = runs.atomic("add", 1)
    with when(executor.check_probes != 0):
        check_status(_CHECK_PROBES.call_at(executor.check_probes, words, workspace))
    check_status(
        RUN.call_at(executor.run, frame, Ptr.at(workspace), executor.workspace_size), frame
    )
    with loop(executor.outputs) as i, when((output := executor.output(i)).offset >= 0):
        scatter(output.tensor.words, Ptr.at(frame[output.slot]))
    leave(0)


@routine(WORDS)
def release_executor(words: Ptr) -> None:
    with when(words.address != 0), when(Executor(words).add_references(-1) == 0):
        _free_outputs(Executor(words))
        system.free(words.address)
