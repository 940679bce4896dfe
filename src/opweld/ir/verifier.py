"""Checking that a module is well formed."""

from opweld.ir.definition import Trait
from opweld.ir.graph import Block, Module, Operation, Value
from opweld.ir.printer import explain
from opweld.ir.requirements import Invalid, check
from opweld.ir.sizes import Symbol, symbols_in

_Scope = set[Value | Symbol]


def verify(module: Module) -> None:
    """Raise `Invalid` for the first operation that breaks a rule."""
    _verify_block(module.body, set())
    names, outputs = len(module.output_names), len(module.outputs)
    check(names == outputs, f"the module names {names} outputs but yields {outputs}")


def _verify_block(block: Block, scope: _Scope) -> None:
    added: list[Value | Symbol] = [*block.arguments, *block.defines]
    scope.update(added)
    for symbol in symbols_in([argument.shape for argument in block.arguments]):
        check(symbol in scope, f"a block's argument has the undefined size {symbol}")
    check(block.last and block.last.definition.has(Trait.TERMINATOR), "a block must end in yield")
    for op in block:
        for inner in op.blocks:
            _verify_block(inner, scope)
        try:
            _verify_operation(op, block, scope)
        except Invalid as reason:
            raise Invalid(explain(op, str(reason))) from None
        added += [*op.results, *op.defines]
        scope.update(op.results, op.defines)
    scope.difference_update(added)


def _verify_operation(op: Operation, block: Block, scope: _Scope) -> None:
    definition = op.definition
    check(op is block.last or not definition.has(Trait.TERMINATOR), "must be last in its block")
    for index, operand in enumerate(op.operands):
        check(operand in scope, f"operand {index} is not defined before this use")
        check((op, index) in operand.uses, f"operand {index} does not list this use")
    for result in op.results:
        for user, index in result.uses:
            check(user.operands[index : index + 1] == [result], "lists a use that is not there")
    for symbol in op.defines:
        check(symbol not in scope, f"the size {symbol} is defined twice")
    for symbol in op.symbols:
        check(symbol in scope or symbol in op.defines, f"the size {symbol} is not defined here")
    inferred, _ = definition.infer(op.operands, definition.bind(op.operands, op.attributes))
    stated = [result.type for result in op.results]
    check(inferred is None or stated == [inferred], f"gives {inferred}, not {stated}")
    if definition.check_regions:
        definition.check_regions(op)
    else:
        check(not op.regions, "takes no regions")
