"""Moving all work that depends only on constants into a module of its own, which runs once."""

from collections.abc import Callable, Sequence

from opweld.dtypes import Array
from opweld.ir import Block, Builder, Module, Operation, Trait, Value, yield_
from opweld.opset import constant
from opweld.opset.effects import may_fault
from opweld.passes.simplify import remove_dead_code


def prepare_weights(
    module: Module,
    run: Callable[[Module], Sequence[Array]],
    stays: Callable[[Operation], bool] = lambda op: op.definition.has(Trait.VIEW),
) -> bool:
    """Replace each such result with a constant, which `run` computes. Says if there were any.

    An operation that `stays` is applied to that constant in the module, as a view is for free.
    """
    fixed: dict[Operation, None] = {}
    for op in module.walk():
        ready = all(operand.producer in fixed for operand in op.operands)
        static = ready and not op.definition.is_structural and not op.symbols
        if static and (op.block is module.body or not may_fault(op)):
            fixed[op] = None
    wanted = _frontier(fixed, stays)
    if not wanted:
        return False
    body, clones = Block(), dict[Value, Value]()
    for op in fixed:
        body.insert(op.clone(clones))
    Builder(body).create(yield_, [clones[op.result] for op in wanted])
    preparation = Module(body, tuple(map(str, range(len(wanted)))))
    remove_dead_code(preparation)
    for op, array in zip(wanted, run(preparation), strict=True):
        with Builder.at(op):
            op.result.replace_with(constant(value=array))
    remove_dead_code(module)
    return True


def _frontier(fixed: dict[Operation, None], stays: Callable[[Operation], bool]) -> list[Operation]:
    """The fixed operations whose results the rest needs."""
    staying: set[Operation] = set()
    wanted = []
    for op in reversed(fixed):
        if any(user not in fixed or user in staying for user in op.result.users):
            if stays(op):
                staying.add(op)
            elif op.definition is not constant:
                wanted.append(op)
    return wanted[::-1]
