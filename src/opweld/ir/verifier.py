"""Checking that operations and modules are well formed."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from opweld.ir.printer import explain, path
from opweld.ir.requirements import Invalid, check
from opweld.ir.sizes import Symbol, symbols_in
from opweld.ir.traits import Trait

if TYPE_CHECKING:
    from opweld.ir.graph import Block, Module, Operation, Value

    _Scope = set[Value | Symbol]


def verify_module(module: Module) -> None:
    body = module.body
    _verify_block(body, set())
    names, outputs = len(module.output_names), len(module.outputs)
    check(names == outputs, f"the module names {names} outputs but yields {outputs}")
    check(len(set(module.output_names)) == names, "two outputs have one name")
    check(len({x.name for x in module.inputs}) == len(module.inputs), "two inputs have one name")
    sizes = {size for value in module.inputs for size in value.shape}
    for symbol in body.defines:
        check(symbol in sizes and not symbol.signed, f"no input gives the size {symbol} its value")


def verify_operation(op: Operation) -> None:
    scope: _Scope = set()
    inner: Operation | None = op
    while inner and inner.block:
        scope.update(inner.block.arguments, inner.block.defines)
        earlier = inner.previous
        while earlier:
            scope.update(earlier.results, earlier.defines)
            earlier = earlier.previous
        inner = inner.parent
    _verify_operation(op, scope)


def _verify_block(block: Block, scope: _Scope) -> None:
    added: list[Value | Symbol] = [*block.arguments, *block.defines]
    try:
        _check_definitions(block, block.arguments, block.defines, scope)
        ends = block.last and block.last.definition.has(Trait.TERMINATOR)
        check(ends, "the block does not end in yield")
    except Invalid as reason:
        error = Invalid(f"{reason}{path(block)}")
        error.operation = block.parent
        raise error from None
    scope.update(added)
    for op in block:
        _verify_operation(op, scope)
        added += [*op.results, *op.defines]
        scope.update(op.results, op.defines)
    scope.difference_update(added)


def _check_definitions(
    owner: Block | Operation, values: tuple[Value, ...], symbols: tuple[Symbol, ...], scope: _Scope
) -> None:
    for symbol in symbols:
        check(symbol not in scope and symbols.count(symbol) == 1, f"{symbol} is defined twice")
    for value in values:
        if value.owner is not owner or value in scope:
            raise Invalid(f"{value} is defined twice")
        for user, index in value.uses:
            if user.operands[index : index + 1] != [value] or not user.block:
                raise Invalid(f"{value} lists a use by {user.name} that is not there")
        for size in value.type.shape:
            if isinstance(size, int):
                check(size >= 0, "a size is negative")
            elif unknown := [s for s in size.symbols if s not in scope and s not in symbols]:
                raise Invalid(f"the size {unknown[0]} is not defined here")


def _verify_operation(op: Operation, scope: _Scope) -> None:
    _blaming(op, _check_uses, scope)
    _blaming(op, _check_signature)
    if op.regions or op.definition.check_regions:
        for block in op.blocks:
            _verify_block(block, scope)
        _blaming(op, _check_regions)


def _blaming(op: Operation, check_it: Callable[..., None], *arguments: object) -> None:
    try:
        check_it(op, *arguments)
    except Invalid as reason:
        error = Invalid(explain(op, str(reason)))
        error.operation = op
        raise error from None


def _check_signature(op: Operation) -> None:
    definition = op.definition
    attributes, inferred, requirements = definition.signature(op.operands, op.attributes)
    check(attributes.keys() == op.attributes.keys(), "lacks an attribute")
    definition.check_results(op, inferred)
    check(set(requirements) <= set(op.requirements), "has lost one of its run-time checks")
    check(definition.is_structural or not op.regions, "takes no regions")


def _check_regions(op: Operation) -> None:
    check(all(block.parent is op for block in op.blocks), "holds a block of another operation")
    if op.definition.check_regions:
        op.definition.check_regions(op)


def _check_uses(op: Operation, scope: _Scope) -> None:
    check(not (op.next and op.definition.has(Trait.TERMINATOR)), "must be last in its block")
    for index, operand in enumerate(op.operands):
        if operand not in scope:
            raise Invalid(f"operand {index} is not defined before this use")
        if (op, index) not in operand.uses:
            raise Invalid(f"operand {index} does not list this use")
    for symbol in symbols_in(list(op.attributes.values())) if op.attributes else ():
        check(symbol in scope, f"the size {symbol} is not defined here")
    _check_definitions(op, op.results, op.defines, scope)
