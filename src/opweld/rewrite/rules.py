"""Rules: patterns, and a function that builds their replacement or says why it will not."""

import inspect
import pkgutil
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from opweld.errors import Error
from opweld.ir import Value, check
from opweld.opset import known_scalar
from opweld.rewrite.matcher import Kind, Matcher
from opweld.rewrite.pattern import Pattern, PatternFunction

Replacement = Callable[..., Value | Sequence[Value]]


class Declined(Exception):
    """A rule's pattern matched, but the rule does not hold there."""


def need(holds: object, otherwise: str) -> None:
    """Decline the match, with a reason, unless the precondition holds."""
    if not holds:
        raise Declined(otherwise)


def need_scalar(value: Value) -> float:
    """The number in a constant of one element. Declines the match for any other value."""
    number = known_scalar(value)
    if number is None:
        raise Declined("a value that must be one constant number is not")
    return number


@dataclass(frozen=True)
class Rule:
    name: str
    matchers: tuple[Matcher, ...]
    build: Replacement
    shared: bool

    def __reduce__(self) -> tuple[Callable[[str], object], tuple[str]]:
        """By its name, as a function is pickled."""
        module = self.build.__module__
        if getattr(sys.modules.get(module), self.name, None) is not self:
            raise Error(f"the rule {self.name} cannot be pickled: it is not at the top of a module")
        return pkgutil.resolve_name, (f"{module}:{self.name}",)


def rule(
    *patterns: PatternFunction, kind: Kind = "edge", shared: bool = False
) -> Callable[[Replacement], Rule]:
    """Replace any of the patterns with what the decorated function makes of its parameters.

    An inner value that is used outside a match blocks it. With `shared`, that value is kept.
    A rule is not applied again to what it built.
    """
    check(patterns, "a rule needs a pattern")
    matchers = tuple(Matcher(Pattern(pattern), kind) for pattern in patterns)

    def decorate(build: Replacement) -> Rule:
        signature = inspect.signature(build)
        for matcher in matchers:
            try:
                signature.bind(**dict.fromkeys(matcher.pattern.parameters))
            except TypeError as error:
                raise Error(
                    f"the rule {build.__name__} must take its pattern's parameters: {error}"
                ) from None
        return Rule(build.__name__, matchers, build, shared)

    return decorate


def rules_in(namespace: Mapping[str, object]) -> list[Rule]:
    """The rules among a file's globals. They are tried in the order in which it defines them."""
    return [value for value in namespace.values() if isinstance(value, Rule)]
