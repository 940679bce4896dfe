"""Sinking transposes past element-wise operations, until they meet others and cancel."""

from typing import Any

from opweld.ir import Definition, Operation, Trait, Value
from opweld.ir.context import BUILT_IN
from opweld.opset import is_fixed, reshape, transpose
from opweld.opset.views import undoing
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
        transposes = (op for op in operands[position].users if op.definition is transpose)
        users = [
            (u, op.result)
            for op in transposes
            if op.attributes["perm"] == perm
            for u in op.result.users
        ]
        need(all(_will_follow(*use) for use in users), "the transpose would have to stay as well")
        inner = [x if i == position else _untransposed(x, perm) for i, x in enumerate(operands)]
        return transpose(definition(*inner, **bindings), perm=perm)

    by_arity = (
        lambda a, *, perm, **attributes: pattern([a], perm, attributes),
        lambda a, b, *, perm, **attributes: pattern([a, b], perm, attributes),
        lambda a, b, c, *, perm, **attributes: pattern([a, b, c], perm, attributes),
    )
    return rule(by_arity[len(names) - 1], shared=True)(sink_transpose)


def _will_follow(user: Operation, transposed: Value) -> bool:
    """Whether the transpose is likely to get past this user too."""

    def is_passable(op: Operation | None) -> bool:
        return op is not None and (
            op.definition is transpose or op.definition.has(Trait.ELEMENTWISE)
        )

    others = (x for x in user.operands if x is not transposed and not is_fixed(x))
    return is_passable(user) and all(is_passable(x.producer) for x in others)


def _untransposed(x: Value, perm: tuple[int, ...]) -> Value:
    """The value whose transpose by `perm` is `x`. Declines if it would cost time in a run."""
    op = x.producer
    if op and op.definition is transpose and op.attributes["perm"] == perm:
        return op.operands[0]
    need(is_fixed(x) and x.rank <= len(perm), "another operand is not transposed alike")
    if x.rank == 0:
        return x
    aligned = reshape(x, shape=(1,) * (len(perm) - x.rank) + x.shape)
    return transpose(aligned, perm=undoing(perm))


RULES = [
    _sinking_past(definition, position)
    for definition in BUILT_IN.values()
    if definition.has(Trait.ELEMENTWISE) and not definition.has(Trait.INTERNAL)
    for position in range(1 if definition.has(Trait.COMMUTATIVE) else len(definition.operand_names))
]
