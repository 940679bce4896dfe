"""Exporting a model."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from opweld.backend.target import Target
from opweld.compiler.driver import Compilation, Emitted
from opweld.dsl.control import leave, when
from opweld.dsl.memory import Ptr, text
from opweld.dsl.values import Val, val
from opweld.dtypes import DType, i64
from opweld.errors import Error, Unsupported
from opweld.export import header
from opweld.export.errors import NUMBER, check_status, require, require_non_null
from opweld.export.executors import ALLOCATED, IN_PLACE, Executor, bind_output
from opweld.export.functions import EXECUTOR, INPUT, OUTPUT, Function, Parameter
from opweld.export.interface import Subject
from opweld.export.probes import Probe, probe_checker
from opweld.export.tensors import (
    DATA_TYPES,
    MOST_AXES,
    Tensor,
    read_tensor,
    write_record,
    write_view,
)
from opweld.export.weights import Weights
from opweld.formats.common.imported import Imported
from opweld.ir.sizes import hinted
from opweld.model.hints import Hints, by_symbol
from opweld.opset.callbacks import callback
from opweld.rewrite import Rule
from opweld.runtime.image import TensorInfo
from opweld.runtime.native import system
from opweld.runtime.specialisation import RANDOM_STATE, Fault, Specialisation


class Model(Subject):
    def __init__(
        self,
        read: Callable[[Specialisation], Imported],
        specialisation: Specialisation,
        target: Target,
        rules: Sequence[Rule],
        hints: Hints = (),
    ) -> None:
        def emitted(imported: Imported, suffix: str = "") -> Emitted:
            with hinted(by_symbol(hints, imported)):
                program = Compilation(imported.module, target, None, rules=rules).emitted(suffix)
            if program.functions:
                raise Unsupported(f"the model has a {callback.name} to Python, which C cannot make")
            return program

        whole = read(specialisation)
        if whole.declared and any(info.is_sequence for info in whole.declared.inputs):
            raise Unsupported("the model takes a sequence, which a DLTensor is not")
        if whole.needed_value:
            remedy = "choose a variant with --input or --shape"
            raise Unsupported(f"the model depends on {whole.needed_value}; {remedy}")
        program, self._probes = emitted(whole.whole()), list[Probe]()
        for i, answer in enumerate(specialisation.answers):
            probe, suffix = read(specialisation.up_to(i)), f"_probe_{i}"
            if isinstance(answer, Fault):
                raise Error(f"these inputs do not settle {probe.needed_value}: {answer.message}")
            self._probes.append(Probe(emitted(probe, suffix), suffix, probe.needed_value, answer))
        self.programs = [program, *(probe.program for probe in self._probes)]
        self.weights = Weights([each.weights for each in self.programs])
        self._interface = interface = program.interface
        self._inputs = [info for info in interface.inputs if info.name != RANDOM_STATE]
        for info in (*self._inputs, *interface.outputs):
            _check_fits_dlpack(info)
        self.parameters = [
            *_parameters(INPUT, "in", self._inputs, [False] * len(self._inputs)),
            *_parameters(OUTPUT, "out", interface.outputs, interface.allocated),
        ]
        self.outputs = {
            position: f'output "{info.name}"'
            for position, info in enumerate(interface.outputs, len(self._inputs))
        }
        self._slots = interface.output_words
        lengths = (each.interface.frame_words for each in self.programs)
        *self._frames, self._random_words = itertools.accumulate(lengths, initial=0)
        self.frame_words = self._random_words + 2

    def plan(self, executor: Executor, arguments: Sequence[Any], binds: Val) -> None:
        inputs, frame = Tensor.uninitialised(len(self._inputs)), executor.frame
        tensors = {info.name: inputs[i] for i, info in enumerate(self._inputs)}
        for given, (name, tensor) in zip(arguments, tensors.items(), strict=False):
            check_status(read_tensor(given, text(f'input "{name}"'), tensor.words))
        self._plan_programs(executor, tensors)
        for i, (position, name) in enumerate(self.outputs.items()):
            info, is_allocated = self._interface.outputs[i], self._interface.allocated[i]
            output = executor.output(i)
            output.filled(slot=self._slots[i], offset=ALLOCATED if is_allocated else IN_PLACE)
            output.tensor.declare(DType.named(info.dtype), len(info.shape))
            for axis, size in enumerate(info.shape):
                planned = -1 if is_allocated else frame[self._slots[i] + 1 + axis]
                output.tensor.sizes[axis] = size if isinstance(size, int) else planned
            with when(binds):
                given, count = arguments[position], len(self._inputs)
                if is_allocated:
                    message = " must be NULL, since only a run can tell its size"
                    require(given.address == 0, message, prefix=text(name))
                    continue
                check_status(bind_output(output.words, given, text(name), inputs.words, count))
                with when(~output.tensor.is_dense()):
                    output.offset = 0

    def _plan_programs(self, executor: Executor, tensors: dict[str, Tensor]) -> None:
        for program, start in zip(self.programs, self._frames, strict=True):
            record = executor.frame + (start + program.interface.first_input_word)
            for info in program.interface.inputs:
                if info.name == RANDOM_STATE and RANDOM_STATE not in tensors:
                    tensors[RANDOM_STATE] = self._random_state(executor)
                record = write_record(record, tensors[info.name], len(info.shape))
        for i, probe in enumerate(self._probes, 1):
            frame = executor.frame + self._frames[i]
            executor.plan_frame(frame, probe.suffix, self.weights.table(i))
        executor.plan("", self.weights.table())
        if self._probes:
            executor.check_probes = probe_checker(self._probes, self._frames[1:]).address

    def _random_state(self, executor: Executor) -> Tensor:
        tensor, words = Tensor.uninitialised(), executor.frame + self._random_words
        words[0], executor.run_number = system.nanoseconds(), (words + 1).address
        tensor.declare(i64, 1, words.address)
        tensor.sizes[0] = 2
        tensor.make_dense()
        return tensor

    def extra_functions(self) -> list[Function]:
        summary = (
            "After a run, describe an output whose size depends on the data. Its data and shape "
            "are the executor's, and last until that runs again or is destroyed."
        )
        parameters = [
            Parameter(EXECUTOR, "executor"),
            Parameter("int32_t", "index"),
            Parameter(OUTPUT, "output"),
        ]
        function = Function("GetOutput", summary, parameters, _get_output)
        return [function] if any(self._interface.allocated) else []


def _get_output(words: Ptr, index: Val, given: Ptr) -> None:
    require_non_null(words, "the executor")
    require_non_null(given, "the output")
    executor, index = Executor(words), val(index).to(i64)
    executor.require_same_export()
    require((index >= 0) & (index < executor.outputs), f"there is no output {NUMBER}", index)
    output = executor.output(index)
    require(output.offset == ALLOCATED, f"output {NUMBER} is in the tensor that was given", index)
    record = executor.frame + output.slot
    require(record[0] != 0, "the executor has not run, or its last run failed")
    write_view(given, output.tensor, record[0], record + 1)
    leave(0)


def _check_fits_dlpack(info: TensorInfo) -> None:
    if DType.named(info.dtype) not in DATA_TYPES:
        raise Unsupported(f'"{info.name}" is {info.dtype}, and C takes no type of under 8 bits')
    if len(info.shape) > MOST_AXES:
        raise Unsupported(f'"{info.name}" has {len(info.shape)} axes, and C takes {MOST_AXES}')


def _parameters(
    type: str, prefix: str, infos: Sequence[TensorInfo], allocated: Sequence[bool]
) -> list[Parameter]:
    names, parameters = header.identifiers(prefix, (info.name for info in infos)), []
    for i, (name, info) in enumerate(zip(names, infos, strict=True)):
        sizes = (header.sanitised(size) if _is_number_or_name(size) else "?" for size in info.shape)
        note = (
            f"{info.dtype}[{', '.join(sizes)}]" + f": pass NULL, and get output {i}" * allocated[i]
        )
        parameters.append(Parameter(type, name, note))
    return parameters


def _is_number_or_name(size: int | str | None) -> bool:
    return isinstance(size, int) or bool(size and size.isidentifier())
