"""Moving all work that depends only on constants into a module of its own, which runs once."""

from collections.abc import Callable, Sequence

from opweld.dtypes import Array
from opweld.ir import Block, Builder, Module, Operation, Value, yield_
from opweld.kernels.registry import Form, find, form_of
from opweld.opset import constant
from opweld.passes.simplify import remove_dead_code


def prepare_weights(module: Module, run: Callable[[Module], Sequence[Array]]) -> None:
    """Replace each such result with a constant, which `run` computes natively."""
    fixed: dict[Operation, None] = {}
    for op in module.body.walk():
        kernel = find(op)
        safe = kernel and (op.block is module.body or not kernel.may_fault)
        if safe and not op.symbols and all(operand.producer in fixed for operand in op.operands):
            fixed[op] = None
    wanted = _frontier(fixed)
    if not wanted:
        return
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


def _frontier(fixed: dict[Operation, None]) -> list[Operation]:
    """The fixed operations whose results the rest needs. Views are free, so they stay behind."""
    staying: set[Operation] = set()
    wanted = []
    for op in reversed(fixed):
        if any(user not in fixed or user in staying for user in op.result.users):
            if form_of(op) is Form.VIEW:
                staying.add(op)
            elif op.definition is not constant:
                wanted.append(op)
    return wanted[::-1]
