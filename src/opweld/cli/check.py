"""Finding the first rewrite or operation at which a compiled model differs from its reference."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from opweld.backend.target import host
from opweld.cli.engines import difference
from opweld.compiler.driver import Compilation
from opweld.dtypes import Array
from opweld.errors import Error
from opweld.ir import Builder, Module, Operation, Value, yield_
from opweld.ir.printer import describe
from opweld.kernels.core.group import Group
from opweld.opset import constant
from opweld.opset.interpreter import Interpreter, interpret
from opweld.passes.pipeline import Pass, lowering, portable, run_passes
from opweld.rewrite import Rule
from opweld.rewrite.log import Log
from opweld.runtime.executor import Executor
from opweld.runtime.program import Program


@dataclass
class Investigation:
    module: Module
    feeds: Mapping[str, Array]
    expected: Sequence[Array]
    rules: Sequence[Rule]
    tolerance: float

    def culprit(self) -> str:
        return (
            self._first_bad_rewrite()
            or self._first_bad_kernel()
            or "no one rewrite or operation differs: rounding adds up, or a buffer is misplaced"
        )

    def _differs(self, module: Module) -> bool:
        try:
            outputs = list(interpret(module, self.feeds).values())
        except Error:
            return True
        return difference(outputs, self.expected) > self.tolerance

    def _first_bad_rewrite(self) -> str:
        module, log = self.module.clone(), Log()
        for each in (*portable(self.rules), *lowering(host().tiling)):
            before, done = module.clone(), len(log.rewrites)
            run_passes(module, [each], log)
            if self._differs(module):
                return self._bisect(before, each, log, done)
        return ""

    def _bisect(self, start: Module, culprit: Pass, log: Log, done: int) -> str:
        def differs_after(count: int) -> bool:
            module = start.clone()
            run_passes(module, [culprit], Log(limit=count))
            return self._differs(module)

        count = bisect_left(range(len(log.rewrites) - done), True, key=differs_after)
        if not count:
            return f'the results first differ after the pass "{culprit.name}"'
        return f"the results first differ after rewrite {log.rewrites[done + count - 1]}"

    def _first_bad_kernel(self) -> str:
        module = self.module.clone()
        compilation = Compilation(module, host(), 1, rules=self.rules)
        list(compilation.stages())
        if self._differs(module):
            return "the results first differ once weights are prepared and operations fused"
        values = [x for op in module.body if op.definition is not constant for x in op.results]
        module.body.terminator.erase()
        Builder(module.body).create(yield_, values)
        module.output_names = tuple(map(str, range(len(values))))
        reference = module.clone()  # compiling inserts copies
        native = Executor(Program(compilation.finish(), 1), self.feeds).run().values()
        checker = _Checker(dict(zip(reference.outputs, native, strict=True)), self.tolerance)
        checker.block(reference.body, [self.feeds[value.name] for value in reference.inputs])
        return checker.finding


class _Checker(Interpreter):
    """Gives each operation the native values of its operands, so that errors do not carry over."""

    def __init__(self, native: dict[Value, Array], tolerance: float) -> None:
        super().__init__()
        self.native, self.tolerance, self.finding = native, tolerance, ""

    def operation(self, op: Operation, operands: Sequence[Array]) -> Sequence[Array]:
        expected = super().operation(op, operands)
        if self.finding or not op.results or op.results[0] not in self.native:
            return expected
        actual = [self.native[result] for result in op.results]
        error = difference(actual, expected)
        if error <= self.tolerance:
            return actual
        parts = Group(op).ops if len(op.results) == 1 else [op]
        names = " + ".join(part.name for part in parts if part.operands) or op.name
        self.finding = f"the first operation to differ is {names}, by {error:.1e}{describe(op)}"
        return expected
