"""Probes compute the values that a variant was specialised on. A run fails if one has changed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opweld.compiler.driver import Emitted
from opweld.dsl.control import leave
from opweld.dsl.memory import Ptr, stack, text, words
from opweld.dsl.routine import WORDS, Routine
from opweld.dsl.values import Val
from opweld.dtypes import DType, i32, i64
from opweld.export.errors import check_status, require
from opweld.export.executors import RUN, Executor
from opweld.runtime import abi
from opweld.runtime.native import system


class Probe(NamedTuple):
    program: Emitted
    suffix: str
    needed_value: str
    answer: Sequence[float]

    def check(self, frame: Ptr, workspace: Ptr, size: Val) -> None:
        interface = self.program.interface
        expected = np.array(self.answer, DType.named(interface.outputs[0].dtype).numpy).tobytes()
        in_words = np.frombuffer(expected + bytes(-len(expected) % 8), np.int64).tolist()
        found = stack(i64, len(in_words))
        frame[interface.output_words[0]] = found.address
        run = Routine(abi.RUN + self.suffix, RUN.parameters, i32)
        check_status(run(frame, workspace, size), frame)
        is_same = system.call("memcmp", found, words(in_words), len(expected)) == 0
        prefix = f"these inputs need another variant of the model: they change {self.needed_value}"
        require(is_same, "", prefix=text(prefix))


def probe_checker(probes: Sequence[Probe], starts: Sequence[int]) -> Routine:
    """`starts` are the offsets of the probes' frames from the executor's frame."""

    def check_probes(executor_words: Ptr, workspace: Val) -> None:
        executor = Executor(executor_words)
        for probe, start in zip(probes, starts, strict=True):
            probe.check(executor.frame + start, Ptr.at(workspace), executor.workspace_size)
        leave(0)

    return Routine("opweld_check_probes", [WORDS, i64], i32, check_probes)
