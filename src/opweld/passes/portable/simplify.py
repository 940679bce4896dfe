"""Constant and shape folding, common subexpression elimination, and dead code elimination."""

from collections import ChainMap
from collections.abc import Hashable, Sequence

import numpy as np

from opweld.ir import Block, Builder, Invalid, Module, Operation, Size, Symbol, TensorType, Value
from opweld.ir.lazy import LazyArray
from opweld.ir.printer import explain
from opweld.ir.sizes import at_most, substitute
from opweld.opset import if_, known_scalar, name_size, read_size, reshape
from opweld.opset.assertions import asserts
from opweld.opset.folding import fold
from opweld.opset.sources import known_sizes
from opweld.rewrite.log import Log

_LARGEST_COMPARED = 1024  # bytes; larger constants are the same only if they are one array


def simplify(module: Module, log: Log) -> None:
    _Simplifier(log).block(module.body, ChainMap())
    remove_dead_code(module)


def _key(attribute: object) -> Hashable:
    if isinstance(attribute, LazyArray):
        return attribute
    if not isinstance(attribute, np.ndarray):
        return repr(attribute)  # which tells 0.0 from -0.0
    if attribute.nbytes > _LARGEST_COMPARED:
        return id(attribute)
    return attribute.dtype, attribute.shape, attribute.tobytes()


def _known_size(op: Operation) -> Size | None:
    """The value that an operation gives its symbol, if it is known and can replace the symbol."""
    size: Size | None = None
    if op.definition is read_size and (known := known_sizes(op.operands[0])) is not None:
        size = known.item()
    elif op.definition is name_size and isinstance(op.attributes["size"], int):
        size = op.attributes["size"]
    return size if size is not None and (op.defines[0].signed or at_most(0, size)) else None


class _Simplifier:
    """One forward sweep. When a symbol's definition is removed, its later uses are replaced."""

    def __init__(self, log: Log) -> None:
        self.log = log
        self.sizes: dict[Symbol, Size] = {}

    def block(self, block: Block, seen: ChainMap[Hashable, Operation]) -> None:
        self._retype(block.arguments)
        for op in block:
            self._operation(op, seen)

    def _operation(self, op: Operation, seen: ChainMap[Hashable, Operation]) -> None:
        if self.sizes:
            self._refresh(op)
        condition = known_scalar(op.operands[0]) if op.definition is if_ else None
        if condition is not None and not self.log.is_full:
            self.log.add("inline_branch", [op.name], [], op.location)
            self._inline(op, op.regions[0 if condition else 1].blocks, seen)
        elif op.regions:
            for inner in op.blocks:
                self.block(inner, seen.new_child())
        elif op.defines and (size := _known_size(op)) is not None:
            self.sizes[op.defines[0]] = size
            op.erase()
        elif op.results or op.defines:
            self._fold_or_share(op, seen)

    def _fold_or_share(self, op: Operation, seen: ChainMap[Hashable, Operation]) -> None:
        with Builder.at(op):
            folded = fold(op)
        if folded and folded.producer:
            self._replace(op, [folded])
            op = folded.producer
        signs = tuple(symbol.signed for symbol in op.defines)
        key = (op.definition, tuple(op.operands), tuple(map(_key, op.attributes.values())), signs)
        earlier = seen.setdefault(key, op)
        if earlier is not op:
            self.sizes.update(zip(op.defines, earlier.defines, strict=True))
            self._replace(op, earlier.results)

    def _inline(
        self, op: Operation, taken: list[Block], seen: ChainMap[Hashable, Operation]
    ) -> None:
        assert op.block is not None
        for block in taken:
            for inner in list(block)[:-1]:
                op.block.insert(inner, op)
                self._operation(inner, seen)
        self._replace(op, list(taken[0].yielded) if taken else [])

    def _replace(self, op: Operation, values: Sequence[Value]) -> None:
        for old, new in zip(op.results, values, strict=True):
            for size, actual in zip(old.shape, new.shape, strict=True):
                if isinstance(size, Symbol) and size in op.defines:
                    self.sizes[size] = actual
            old.replace_with(new)
        op.erase()

    def _retype(self, values: Sequence[Value]) -> None:
        for value in values:
            value.type = TensorType(value.dtype, substitute(value.shape, self.sizes))

    def _refresh(self, op: Operation) -> None:
        op.attributes = {name: substitute(v, self.sizes) for name, v in op.attributes.items()}
        self._retype(op.results)
        try:
            _, inferred, op.requirements = op.definition.signature(op.operands, op.attributes)
        except Invalid as reason:
            raise Invalid(explain(op, str(reason))) from None
        for result, type in zip(op.results, inferred, strict=False):
            if type == result.type:
                continue
            # Equal sizes may now be different expressions, and enclosing regions use the old ones.
            uses, shape = list(result.uses), result.shape
            result.type = type
            assert op.next is not None
            with Builder.at(op.next):
                restored = reshape(result, shape=shape)
            for user, index in uses:
                user.set_operand(index, restored)


def remove_dead_code(module: Module) -> None:
    _sweep(module.body, set())


def _sweep(block: Block, needed: set[Symbol]) -> None:
    for op in reversed(list(block)):
        used = any(result.uses for result in op.results) or not needed.isdisjoint(op.defines)
        if used or op is block.last or asserts(op):
            needed.update(op.symbols)
            for inner in op.blocks:
                _sweep(inner, needed)
        else:
            op.erase()
