"""The pattern matcher and the driver of rewrite rules."""

from opweld.rewrite.matcher import Match, match
from opweld.rewrite.rules import Rule, need, need_scalar, rule

__all__ = ["Match", "Rule", "match", "need", "need_scalar", "rule"]
