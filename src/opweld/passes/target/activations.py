"""Moving activations above the reshapes that would keep them out of a product's epilogue."""

from opweld import opset
from opweld.ir import Builder, Module, Trait, Value

_PRODUCTS = (opset.conv, opset.matmul, opset.linear)


def hoist_activations(module: Module) -> None:
    moved = set[Value]()
    for op in module.walk():
        tensors = {x for x in op.operands if x.rank}
        if not op.definition.has(Trait.ELEMENTWISE) or len(tensors) != 1:
            continue
        (reshaped,) = tensors
        view = reshaped.producer
        if not (view and view.definition is opset.reshape and view.block is op.block):
            continue
        (source,) = view.operands
        follows = source in moved or (source.producer and source.producer.definition in _PRODUCTS)
        if follows and len(source.uses) == 1 and set(reshaped.users) == {op}:
            with Builder.at(op):
                operands = (source if x is reshaped else x for x in op.operands)
                moved.add(early := op.definition(*operands, **op.attributes))
                op.result.replace_with(opset.reshape(early, **view.attributes))
            op.erase()
            view.erase()
