"""Applying rules to a fixed point, and finding near misses."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from opweld.errors import Error, Status
from opweld.ir import Block, Definition, Location, Module, Operation, Value
from opweld.opset import constant
from opweld.opset.assertions import asserts
from opweld.opset.folding import FoldingBuilder
from opweld.rewrite.log import Log
from opweld.rewrite.matcher import Match, Matcher, sources_of
from opweld.rewrite.rules import Declined, Rule, need

_MOST_SWEEPS = 100
_MOST_GROWTH = 50  # rewrites for each operation that the module began with

_Candidates = list[tuple[Rule, Matcher]]


def _by_root(rules: Iterable[Rule]) -> dict[Definition[...], _Candidates]:
    table: dict[Definition[...], _Candidates] = defaultdict(list)
    for rule in rules:
        for matcher in rule.matchers:
            table[matcher.pattern.root.definition].append((rule, matcher))
    return table


def apply_rules(module: Module, log: Log, rules: Iterable[Rule]) -> None:
    """Sweep in program order. At each operation, the first rule that holds is applied."""
    table = _by_root(rules)
    budget = len(log.rewrites) + 1000 + _MOST_GROWTH * sum(1 for _ in module.walk())
    for _ in range(_MOST_SWEEPS):
        before = len(log.rewrites)
        for op in module.walk():
            if op.definition in table and not log.is_full:
                _rewrite(op, table[op.definition], log)
        if len(log.rewrites) == before:
            return
        if len(log.rewrites) > budget:
            break
    names = ", ".join(sorted({rewrite.rule for rewrite in log.rewrites[-_MOST_SWEEPS // 2 :]}))
    raise Error(
        f"these rules never finish, as each makes work for the next: {names}", Status.INTERNAL
    )


def _rewrite(op: Operation, candidates: _Candidates, log: Log) -> None:
    sources = sources_of(op)
    for rule, matcher in candidates:
        for match in matcher.at(op) if matcher.may_match(sources) else ():
            try:
                draft = _draft(rule, match)
            except Declined:
                continue
            _commit(rule, match, draft, log)
            return


class _Draft(NamedTuple):
    """A replacement that is not yet part of the module."""

    block: Block
    results: list[Value]
    before: Operation


def _draft(rule: Rule, match: Match) -> _Draft:
    need(not match.flaw, match.flaw)
    need(any(op.made_by is not rule for op in match.operations), "the rule built this itself")
    need(rule.shared or match.is_closed, "an inner value is used outside the match")
    last, block = _insertion_point(match), Block()
    try:
        with FoldingBuilder(block, location=last.location):
            built = rule.build(**match.bindings)
        results = [built] if isinstance(built, Value) else built
        values = isinstance(results, list | tuple) and all(isinstance(x, Value) for x in results)
        if not values or len(results) != len(match.results):
            raise Error(f"it must return {len(match.results)} values, as its pattern does")
        for old, new in zip(match.results, results, strict=True):
            if new.type != old.type:
                raise Declined(f"it would give {new.type} in place of {old.type}")
    except BaseException as error:
        block.erase()
        if isinstance(error, Error):
            raise Error(f"the rule {rule.name} failed: {error}", error.status) from None
        raise
    return _Draft(block, list(results), last)


def _insertion_point(match: Match) -> Operation:
    """The last operation that gives a result. Every input is defined by then."""
    root = match.operations[0]
    producers = {result.producer or root for result in match.results}
    if len(producers) == 1:
        return root
    need(all(op.block is root.block for op in producers), "its results are in different regions")
    last = max(producers, key=lambda op: op.position)
    users = (user for x in match.results for user in x.users if user not in match.operations)
    need(all(user.position > last.position for user in users), "a result is used before its end")
    return last


def _commit(rule: Rule, match: Match, draft: _Draft, log: Log) -> None:
    block, added = draft.before.block, list(draft.block)
    assert block is not None
    for value in match.bindings.values():  # a constant of a matched region outlives the region
        if (
            isinstance(value, Value)
            and value.producer
            and value.producer.parent in match.operations
        ):
            block.insert(value.producer, draft.before)
    location = Location.merge(op.location for op in match.operations)
    for op in draft.block.walk():
        op.made_by, op.location = rule, location
    for op in added:
        block.insert(op, draft.before)
    for old, new in zip(match.results, draft.results, strict=True):
        old.replace_with(new)
    replaced = [op.name for op in reversed(match.operations)]
    _erase_unused([*added, *(x.producer for x in match.results if x.producer)])
    kept = [op.name for op in added if op.block and op.definition is not constant]
    log.add(rule.name, replaced, kept, location)


def _erase_unused(pending: list[Operation]) -> None:
    """Erase those of the operations that nothing uses, and then whatever only they used."""
    while pending:
        op = pending.pop()
        is_used = op.defines or any(result.uses for result in op.results)
        if op.block and not is_used and not asserts(op):
            users = (op, *(inner for block in op.blocks for inner in block.walk()))
            pending += [x.producer for user in users for x in user.operands if x.producer]
            op.erase()


class NearMiss(NamedTuple):
    rule: str
    reason: str
    location: Location

    def __str__(self) -> str:
        return f"{self.rule}{f', at {self.location}' if self.location else ''}: {self.reason}"


def near_misses(module: Module, rules: Iterable[Rule]) -> Iterator[NearMiss]:
    """Where a rule's pattern is found and it declines, or all but one detail of it is found.

    Patterns of one operation are left out, and near matches need more than three.
    """
    table = _by_root(rules)
    for op in module.walk():
        reasons: dict[str, NearMiss] = {}
        for rule, matcher in table.get(op.definition, ()):
            size = len(matcher.pattern.operations)
            found = sorted(matcher.at(op, near=size > 3), key=lambda match: bool(match.flaw))
            for match in found if size > 1 else ():
                try:
                    _draft(rule, match).block.erase()
                except Declined as reason:
                    reasons.setdefault(rule.name, NearMiss(rule.name, str(reason), op.location))
        yield from reasons.values()
