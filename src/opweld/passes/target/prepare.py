"""Moving all work that depends only on constants into a module of its own, which runs once."""

from collections.abc import Callable, Sequence

import numpy as np

from opweld.dtypes import Array
from opweld.errors import Error
from opweld.ir import Block, Builder, Module, Operation, Trait, Value, yield_
from opweld.ir.lazy import LazyArray
from opweld.ir.printer import explain
from opweld.ir.sizes import estimate, product
from opweld.kernels.core.group import is_immediate
from opweld.limits import most_folded_bytes
from opweld.opset import constant, is_constant
from opweld.opset.effects import may_fault
from opweld.passes.portable.simplify import remove_dead_code


def prepare_weights(
    module: Module,
    run: Callable[[Module], Sequence[Array | LazyArray]],
    stays: Callable[[Operation], bool] = lambda op: op.definition.has(Trait.VIEW),
) -> bool:
    """Replace such results with constants, which `run` computes. Returns whether there were any.

    An operation for which `stays` holds is left in the module. By default those are the free views.
    """
    fixed = _fixed(module)
    wanted = _frontier(fixed, stays)
    if not wanted:
        return False
    body, clones = Block(), dict[Value, Value]()
    for op in fixed:
        body.insert(op.clone(clones))
    Builder(body).create(yield_, [clones[value] for value in wanted])
    preparation = Module(body, tuple(map(str, range(len(wanted)))))
    remove_dead_code(preparation)
    _check_size_limit(preparation)
    for value, array in zip(wanted, run(preparation), strict=True):
        assert value.producer is not None
        with Builder.at(value.producer):
            # Kernels are emitted first, so what is part of their code cannot wait.
            value.replace_with(constant(value=np.asarray(array) if is_immediate(value) else array))
    remove_dead_code(module)
    return True


def hoist_weights(module: Module) -> None:
    """Move such work out of branches, so that those which do the same can share its results."""
    for op in _fixed(module):
        outermost = op
        while outermost.block and outermost.block.parent:
            outermost = outermost.block.parent
        if outermost is not op:
            module.body.insert(op, outermost)


def _fixed(module: Module) -> dict[Operation, None]:
    fixed: dict[Operation, None] = {}
    for op in module.walk():
        ready = all(operand.producer in fixed for operand in op.operands)
        is_kept = not (op.definition.is_structural or op.definition.has(Trait.TRANSIENT))
        static = ready and is_kept and not op.symbols
        if static and (op.block is module.body or not may_fault(op)):
            fixed[op] = None
    return fixed


def _check_size_limit(preparation: Module) -> None:
    """A tiny file can ask for any amount of memory, which overcommit would seem to grant."""

    def size(value: Value) -> int:
        return value.dtype.bytes * estimate(product(value.shape))

    values = [value for op in preparation.body for value in op.results]
    most = most_folded_bytes(sum(size(x) for x in values if is_constant(x)))
    largest = max(values, key=size)
    if (needed := max(size(largest), sum(map(size, preparation.outputs)))) > most:
        assert largest.producer is not None
        problem = f"folding constants takes {needed:,} bytes, over this model's limit of {most:,}"
        raise Error(explain(largest.producer, problem))


def _frontier(fixed: dict[Operation, None], stays: Callable[[Operation], bool]) -> list[Value]:
    """The results of fixed operations that the rest needs."""
    staying: set[Operation] = set()
    wanted = []
    for op, value in ((each, x) for each in reversed(fixed) for x in each.results):
        if any(user not in fixed or user in staying for user in value.users):
            if stays(op):
                staying.add(op)
            elif op.definition is not constant:
                wanted.append(value)
    return wanted[::-1]
