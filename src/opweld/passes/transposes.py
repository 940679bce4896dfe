"""Moving transposes past element-wise operations, until they meet others and cancel."""

from typing import Any

from opweld.ir import Definition, Trait, Value
from opweld.ir.context import DEFINITIONS
from opweld.opset import is_fixed, reshape, transpose
from opweld.rewrite import Rule, need, rule


def _sinking_past(definition: Definition[...], position: int) -> Rule:
    """The rule for where the operand at `position` is transposed."""
    names = "abc"[: len(definition.operand_names)]

    def pattern(operands: list[Value], perm: Any, attributes: dict[str, Any]) -> Value:
        operands[position] = transpose(operands[position], perm=perm)
        return definition(*operands, **attributes)

    def sink_transpose(*, perm: tuple[int, ...], **bindings: Any) -> Value:
        operands = [bindings.pop(name) for name in names]
        need(not is_fixed(operands[position]), "a weight's transpose is free")
        inner = [x if i == position else _untransposed(x, perm) for i, x in enumerate(operands)]
        return transpose(definition(*inner, **bindings), perm=perm)

    by_arity = (
        lambda a, *, perm, **attributes: pattern([a], perm, attributes),
        lambda a, b, *, perm, **attributes: pattern([a, b], perm, attributes),
        lambda a, b, c, *, perm, **attributes: pattern([a, b, c], perm, attributes),
    )
    return rule(by_arity[len(names) - 1])(sink_transpose)


def _untransposed(x: Value, perm: tuple[int, ...]) -> Value:
    """What `perm` turns into `x`, if that costs nothing at run time."""
    op = x.producer
    if op and op.definition is transpose and op.attributes["perm"] == perm:
        return op.operands[0]
    need(is_fixed(x) and x.rank <= len(perm), "another operand is not transposed alike")
    if x.rank == 0:
        return x
    aligned = reshape(x, shape=(1,) * (len(perm) - x.rank) + x.shape)
    return transpose(aligned, perm=tuple(map(perm.index, range(len(perm)))))


RULES = [
    _sinking_past(definition, position)
    for definition in list(DEFINITIONS.values())
    if definition.has(Trait.ELEMENTWISE) and definition.is_built_in
    for position in range(1 if definition.has(Trait.COMMUTATIVE) else len(definition.operand_names))
]
