"""The compiler from end to end."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from opweld.backend.target import Target, host
from opweld.compiler.diagnostics.progress import Progress
from opweld.compiler.diagnostics.report import count_layers, report_lines
from opweld.compiler.diagnostics.tracing import Tracer
from opweld.compiler.host.program import host_routines
from opweld.compiler.memory import MemoryPlan
from opweld.compiler.objects import compiling_ahead
from opweld.compiler.schedule import Schedule
from opweld.dsl.routine import Unit, units_of
from opweld.dtypes import Array
from opweld.ir import Module, Size, Symbol, Value
from opweld.ir.sizes import symbols_in
from opweld.kernels.core.task import Tuning
from opweld.opset import while_
from opweld.opset.callbacks import callback
from opweld.passes import pipeline
from opweld.passes.target.layout import ANY_STRIDES, CallingConvention
from opweld.passes.target.prepare import prepare_weights
from opweld.rewrite import Rule
from opweld.rewrite.log import Log
from opweld.runtime.executor import Executor
from opweld.runtime.image import Image, Interface, TensorInfo, suballocate
from opweld.runtime.native.library import ROUTINES
from opweld.runtime.program import Program


class Emitted(NamedTuple):
    """A program whose code is still LLVM IR."""

    interface: Interface
    units: list[Unit]
    weights: list[Array]
    functions: list[object]


class Compilation:
    """Compiles a module to an image, and changes the module on the way.

    Without `optimise`, only the mandatory passes are run.
    """

    def __init__(
        self,
        module: Module,
        target: Target,
        threads: int | None,
        *,
        optimise: bool = True,
        rules: Sequence[Rule] = (),
        calling: CallingConvention = ANY_STRIDES,
        tracer: Tracer | None = None,
        tuning: Tuning | None = None,
    ) -> None:
        self.module, self.target, self.threads, self.optimise = module, target, threads, optimise
        self.rules, self.calling, self.log = rules, calling, Log()
        self.tracer, self.tuning, self._progress = tracer, tuning, Progress()
        self._layers: Counter[str] = Counter()

    def stages(self) -> Iterator[str]:
        """Transform the module, and yield the name of each stage that it reaches."""
        module = self.module
        module.verify()
        yield "imported"
        self._run(module, pipeline.portable(self.rules))
        self._layers = count_layers(module)
        yield "optimised"
        self._run(module, pipeline.lowering(self.target.tiling, self.calling.channels_last))
        yield "lowered"
        prepare_weights(module, self._compute)
        self._run(module, pipeline.FUSION)
        yield "fused"

    def image(self) -> Image:
        with self._progress:
            with compiling_ahead() as ahead:  # LLVM has nothing else to do during the passes
                ahead(units_of(ROUTINES, self.target))
                for _ in self.stages():
                    pass
            return self.finish()

    def emitted(self, suffix: str = "") -> Emitted:
        """For linking with other programs: `suffix` ends the names of its plan and run."""
        with self._progress:
            for _ in self.stages():
                pass
            schedule = Schedule(self.module, self.target, self.calling)
            return self._emit(schedule, "compiling", suffix=suffix)

    def finish(self) -> Image:
        """The image of a module that is through all the stages."""
        schedule = Schedule(self.module, self.target, self.calling, self.tuning)
        return self._image(schedule, "compiling", _gathered, self.tracer)

    def _run(self, module: Module, passes: list[pipeline.Pass]) -> None:
        tracked = self._progress.track(passes, "optimising")
        pipeline.run_passes(module, tracked, self.log, optimise=self.optimise)

    def _compute(self, preparation: Module) -> Sequence[Array]:
        """Weights are prepared on this machine, but packed for the target's tiling."""
        self._run(preparation, pipeline.FUSION)
        schedule = Schedule(preparation, replace(host(), tiling=self.target.tiling))
        program = Program(self._image(schedule, "preparing weights", _in_place), self.threads)
        return list(Executor(program, {}).run().values())

    def _image(
        self,
        schedule: Schedule,
        doing: str,
        place: Callable[[list[Array]], list[Array]],
        tracer: Tracer | None = None,
    ) -> Image:
        with compiling_ahead() as ahead:
            runtime = ahead(units_of(ROUTINES, schedule.target))
            interface, units, weights, functions = self._emit(schedule, doing, ahead, tracer)
            weights = place(weights)
        return Image(
            interface,
            runtime=[unit.compile() for unit in runtime],
            objects=[unit.compile() for unit in units],
            weights=weights,
            functions=functions,
        )

    def _emit(
        self,
        schedule: Schedule,
        doing: str,
        take: Callable[[Iterable[Unit]], list[Unit]] = list,
        tracer: Tracer | None = None,
        suffix: str = "",
    ) -> Emitted:
        target, module = schedule.target, schedule.module
        for op in self._progress.track(schedule.kernel_ops, doing):
            take(units_of([schedule.launch(op).routine], target))
        memory = MemoryPlan(schedule)
        units = take(units_of(host_routines(schedule, memory, tracer, suffix), target))
        interface = Interface(
            inputs=tuple(_info(value.name, value) for value in module.inputs),
            outputs=tuple(map(_info, module.output_names, module.outputs)),
            allocated=tuple(map(memory.is_allocated, module.outputs)),
            allocates=bool(memory.on_heap),
            planned_sizes=len(schedule.plan_definitions),
            report="\n".join(report_lines(schedule, memory, self._layers)),
            listens=any(op.definition in (while_, callback) for op in schedule.ops),
        )
        weights = [op.attributes["value"] for op in schedule.constants]
        functions = [op.attributes["function"] for op in schedule.ops if op.definition is callback]
        return Emitted(interface, units, weights, functions)


def _in_place(weights: list[Array]) -> list[Array]:
    return [np.require(array, None, ["C", "A"]) for array in weights]


def _gathered(weights: list[Array]) -> list[Array]:
    places = suballocate([array.nbytes for array in weights])
    for place, array in zip(places, weights, strict=True):
        place.view(array.dtype).reshape(array.shape)[...] = array
    return places


def _info(name: str, value: Value) -> TensorInfo:
    return TensorInfo(name, value.dtype.full_name, tuple(map(_spelling, value.shape)))


def _spelling(size: Size) -> int | str | None:
    if isinstance(size, int):
        return size
    if any(symbol.serial for symbol in symbols_in(size)):
        return None
    return size.name if isinstance(size, Symbol) else str(size)
