"""The record of rewrites. Each also goes to the `opweld.rewrite` logger, at the debug level."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

from opweld.ir import Location

_logger = logging.getLogger("opweld.rewrite")


@dataclass(frozen=True)
class Rewrite:
    number: int
    rule: str
    replaced: Sequence[str]
    added: Sequence[str]
    location: Location

    def __str__(self) -> str:
        change = f"{', '.join(self.replaced)} -> {', '.join(self.added) or 'nothing'}"
        place = f", at {self.location}" if self.location else ""
        return f"#{self.number} {self.rule}: {change}{place}"


@dataclass
class Log:
    """Rewrites are numbered from 1. None happens after number `limit`, so that one can bisect."""

    limit: int | None = None
    rewrites: list[Rewrite] = field(default_factory=list)

    @property
    def is_full(self) -> bool:
        return self.limit is not None and len(self.rewrites) >= self.limit

    def add(self, rule: str, replaced: Sequence[str], added: Sequence[str], at: Location) -> None:
        self.rewrites.append(Rewrite(len(self.rewrites) + 1, rule, replaced, added, at))
        _logger.debug("%s", self.rewrites[-1])
