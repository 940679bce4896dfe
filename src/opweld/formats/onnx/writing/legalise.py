"""Rewriting a module until ONNX has a spelling for every operation in it."""

from collections.abc import Sequence

from opweld import opset
from opweld.errors import Unsupported
from opweld.formats.onnx.writing.equivalents import EQUIVALENTS
from opweld.formats.onnx.writing.quantised import keep_quantised
from opweld.formats.onnx.writing.spellings import SPELLINGS
from opweld.ir import Block, Composite, Module, Operation, Value
from opweld.ir.printer import explain
from opweld.ir.sizes import clamp
from opweld.opset.folding import FoldingBuilder
from opweld.opset.interpreter import interpret
from opweld.passes.pipeline import TIDYING, run_passes
from opweld.passes.target.prepare import prepare_weights
from opweld.rewrite.log import Log


def legalise(module: Module, version: int) -> None:
    _replace_assertions(module.body)
    while True:
        keep_quantised(module, version)
        if _fold_weights(module) and any(op.definition is opset.read_size for op in module.walk()):
            run_passes(module, TIDYING, Log())  # sizes may have become known
            continue
        pending = [op for op in module.walk() if not _is_writable(op, version)]
        if not pending:
            return
        for op in pending:
            with FoldingBuilder.at(op):
                op.replace_with(_replacement(op))
        run_passes(module, TIDYING, Log())


def _replace_assertions(block: Block) -> None:
    """ONNX has none, but a runtime checks a Gather's index. The block's first result takes one."""
    for op in block:
        for inner in op.blocks:
            _replace_assertions(inner)
    found = [op for op in block if op.definition is opset.assert_]
    if found and block.yielded:
        with FoldingBuilder.at(block.terminator):
            failed = opset.tensor_of([clamp(-op.attributes["margin"], 0, 1) for op in found])
            index = opset.reshape(opset.reduce_max(failed, axes=(0,)), shape=())
            checked = opset.gather(opset.unsqueeze(block.yielded[0], [0]), index, axis=0)
        block.terminator.set_operand(0, checked)
    for op in found:
        op.erase()


def _fold_weights(module: Module) -> bool:
    return prepare_weights(
        module,
        lambda weights: list(interpret(weights, {}).values()),
        stays=lambda op: op.definition is opset.broadcast_to and op.result.rank > 1,
    )


def _is_writable(op: Operation, version: int) -> bool:
    if op.definition.is_structural:
        if not op.definition.is_built_in:
            raise Unsupported(explain(op, "cannot be written as ONNX"))
        return True
    spelling = SPELLINGS.get(op.definition)
    return bool(spelling and spelling.since <= version and spelling.fits(op))


def _replacement(op: Operation) -> Sequence[Value]:
    definition = op.definition
    if isinstance(definition, Composite):
        return definition.expand_all(op.operands, op.attributes)
    if definition not in EQUIVALENTS:
        raise Unsupported(explain(op, "cannot be written as ONNX"))
    return [EQUIVALENTS[definition](*op.operands, **op.attributes)]
