"""Rules, and the driver that applies them until none fires."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from opweld.errors import Error, Status
from opweld.ir import Block, Definition, Location, Module, Operation, Value
from opweld.opset import known_scalar
from opweld.opset.folding import FoldingBuilder
from opweld.rewrite.matcher import Match, matches_at
from opweld.rewrite.pattern import Pattern

_MOST_SWEEPS = 100


class Declined(Exception):
    """A rule's pattern matched, but the rule does not hold there."""


def need(holds: object, otherwise: str) -> None:
    """Decline the match, with a reason, unless the precondition holds."""
    if not holds:
        raise Declined(otherwise)


def need_scalar(value: Value) -> float:
    number = known_scalar(value)
    if number is None:
        raise Declined(f"{value} is not a constant with one element")
    return number


@dataclass(frozen=True)
class Rule:
    """Replaces any of its patterns with what `build` makes of the pattern's parameters.

    With `shared`, it also fires where an inner value has other users, and that value stays.
    """

    name: str
    patterns: tuple[Pattern, ...]
    build: Callable[..., Value]
    shared: bool


def rule(
    *patterns: Callable[..., Value], shared: bool = False
) -> Callable[[Callable[..., Value]], Rule]:
    return lambda build: Rule(build.__name__, tuple(map(Pattern, patterns)), build, shared)


def apply_rules(module: Module, rules: Iterable[Rule]) -> None:
    by_root: dict[Definition[...], list[tuple[Rule, Pattern]]] = defaultdict(list)
    for each in rules:
        for pattern in each.patterns:
            by_root[pattern.root.definition].append((each, pattern))
    for _ in range(_MOST_SWEEPS):
        fired = {_rewrite(op, by_root[op.definition]) for op in module.body.walk()} - {""}
        if not fired:
            return
    raise Error(f"these rules keep undoing each other: {', '.join(sorted(fired))}", Status.INTERNAL)


def _rewrite(op: Operation, candidates: list[tuple[Rule, Pattern]]) -> str:
    """The name of the first rule that fired at `op`, if any did."""
    for candidate, pattern in candidates:
        for match in matches_at(pattern, op):
            try:
                _replace(candidate, match)
            except Declined:
                continue
            return candidate.name
    return ""


def _replace(rule: Rule, match: Match) -> None:
    root = match.operations[0]
    need(rule.shared or match.is_closed, "an inner value is used outside the match")
    draft = Block()
    try:
        with FoldingBuilder(draft, location=Location.merge(op.location for op in match.operations)):
            result = rule.build(**match.bindings)
        need(result.type == root.result.type, f"it would give {result.type}")
    except BaseException:
        draft.erase()
        raise
    assert root.block is not None
    added = list(draft)
    for op in added:
        root.block.insert(op, root)
    root.result.replace_with(result)
    erase_unused([*added, root])


def erase_unused(pending: list[Operation]) -> None:
    """Erase those of the operations that nothing uses, and then whatever only they used."""
    while pending:
        op = pending.pop()
        if op.block and not op.defines and not any(result.uses for result in op.results):
            pending += [operand.producer for operand in op.operands if operand.producer]
            op.erase()
