"""The two-phase C interface, for a model or an operator."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from opweld.backend.target import Target
from opweld.compiler.driver import Emitted
from opweld.dsl.control import leave, when
from opweld.dsl.memory import Ptr, text
from opweld.dsl.routine import WORDS, Routine
from opweld.dsl.values import Val, where
from opweld.dtypes import i32, i64, u64
from opweld.errors import Status
from opweld.export import errors, process, streams
from opweld.export.errors import NUMBER, check_status, fail, require_memory, require_non_null
from opweld.export.executors import Executor, execute, lay_out_workspace, release_executor
from opweld.export.functions import EXECUTOR, NOTHING, STREAM, Function, Parameter
from opweld.export.tensors import write_shape
from opweld.export.weights import Weights


class Subject(ABC):
    """A model or an operator to export.

    Attributes:
        parameters: the C parameters of the planning functions.
        frame_words: how many words an executor needs from the start of its frame.
    """

    programs: Sequence[Emitted]
    weights: Weights
    parameters: Sequence[Parameter]
    outputs: dict[int, str]  # index in `parameters`, and name in error messages
    frame_words: int

    @abstractmethod
    def plan(self, executor: Executor, arguments: Sequence[Any], binds: Val) -> None:
        """Emit code that fills in the executor. If not `binds`, outputs only get their shapes."""

    def extra_functions(self) -> list[Function]:
        return []


def functions_of(subject: Subject, target: Target) -> list[Function]:
    allocates = any(program.interface.allocates for program in subject.programs)
    start, count = process.initialiser(target, allocates=allocates), len(subject.parameters)

    def plan(words: Ptr, binds: Val, *arguments: Any) -> None:
        subject.plan(executor := Executor(words), arguments, binds != 0)
        with when(binds == 0):
            for i, (position, name) in enumerate(subject.outputs.items()):
                check_status(
                    write_shape(arguments[position], text(name), executor.output(i).tensor.words)
                )
        leave(0)

    natives = [WORDS, i64, *(each.native for each in subject.parameters)]
    planner = Routine("opweld_plan_call", natives, i32, plan)

    def planned(arguments: Sequence[Any], *, binds: bool) -> Ptr:
        words = require_memory(Executor.new(len(subject.outputs), subject.frame_words))
        with when((status := planner(words, int(binds), *arguments)) != 0):
            release_executor(words)
            leave(status)
        return words

    def get_output_shapes(*arguments: Any) -> None:
        check_status(start())
        release_executor(planned(arguments, binds=False))
        leave(0)

    def get_workspace_size(*arguments: Any) -> None:
        size, place = arguments[count:]
        require_non_null(place, "the place for the executor")
        place[0] = 0
        require_non_null(size, "the place for the workspace's size")
        check_status(start())
        subject.weights.require_loaded()
        lay_out_workspace(words := planned(arguments[:count], binds=True))
        size[0], place[0] = Executor(words).workspace_size, words.address
        leave(0)

    def run(workspace: Ptr, size: Val, words: Ptr, stream: Ptr) -> None:
        require_non_null(words, "the executor")
        Executor(words).require_same_export()
        subject.weights.require_loaded()
        needed, given = Executor(words).workspace_size, where(workspace.address == 0, 0, size)
        with when(given.bitcast(u64) < needed.bitcast(u64)):
            message = f"the workspace has {NUMBER} bytes, but the plan needs {NUMBER}"
            fail(Status.WORKSPACE_TOO_SMALL, message, given, needed)
        with when(stream.address != 0):
            leave(streams.enqueue(stream, words, workspace.address))
        leave(execute(words, workspace.address))

    results = [Parameter("uint64_t *", "workspaceSize"), Parameter(EXECUTOR + "*", "executor")]
    executor = Parameter(EXECUTOR, "executor")
    workspace = [Parameter("void *", "workspace"), Parameter("uint64_t", "workspaceSize")]
    return [
        Function(
            "GetWorkspaceSize",
            "Phase 1: validate and plan. The executor keeps the tensors' data pointers, and "
            "nothing else of them.",
            [*subject.parameters, *results],
            get_workspace_size,
        ),
        Function(
            "",
            "Phase 2: run at once if the stream is NULL, or else queue the run. An executor may "
            "run many times, but not twice at once.",
            [*workspace, executor, Parameter(STREAM, "stream")],
            run,
        ),
        Function(
            "GetOutputShapes",
            "Describe each output as a contiguous tensor, in all but its data. Beforehand, point "
            "its shape at an array, and set its ndim to that array's length.",
            [each._replace(note="") for each in subject.parameters],
            get_output_shapes,
        ),
        *subject.extra_functions(),
        Function(
            "DestroyExecutor",
            "Free an executor, once its queued runs are done.",
            [executor],
            release_executor,
            NOTHING,
        ),
        errors.GET_LAST_ERROR,
        *subject.weights.functions(start),
        process.SET_THREADS,
        *streams.FUNCTIONS,
    ]
