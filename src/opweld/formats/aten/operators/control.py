"""`torch.cond` and `torch.while_loop`, as regions."""

from collections.abc import Sequence
from typing import Any

from torch.fx import GraphModule

from opweld import opset
from opweld.dtypes import boolean
from opweld.formats.aten.table import Out, Scalar, need, tensor, translates
from opweld.ir import Value


def _condition(x: Scalar) -> Value:
    return opset.reshape(tensor(x, boolean), shape=())


def _tensors(values: Sequence[Any]) -> Sequence[Value]:
    need(all(isinstance(x, Value) for x in values), "it carries something other than tensors")
    return values


@translates("higher_order.cond")
def cond(
    out: Out,
    condition: Scalar,
    if_true: GraphModule,
    if_false: GraphModule,
    operands: Sequence[Any],
) -> Sequence[Value | None]:
    absent = [example is None for example in out.node.meta["val"]]

    def run(graph: GraphModule) -> Sequence[Value]:
        return _tensors([x for x in out.translator.inline(graph, operands) if x is not None])

    results = iter(opset.branch(_condition(condition), lambda: run(if_true), lambda: run(if_false)))
    return [None if is_absent else next(results) for is_absent in absent]


@translates("higher_order.while_loop")
def while_loop(
    out: Out, test: GraphModule, body: GraphModule, carried: Sequence[Any], others: Sequence[Any]
) -> Sequence[Value]:
    translator = out.translator

    def goes_on(values: Sequence[Value]) -> Value:
        return _condition(translator.inline(test, [*values, *others])[0])

    def trip(*values: Value) -> list[Value]:
        following = _tensors(translator.inline(body, [*values, *others]))
        return [goes_on(following), *following]

    translator.loop_depth += 1
    try:
        return opset.loop(goes_on(_tensors(carried)), carried, trip)
    finally:
        translator.loop_depth -= 1
