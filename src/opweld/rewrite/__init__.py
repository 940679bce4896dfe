"""The pattern matcher and the driver of rewrite rules."""

from opweld.rewrite.rules import Rule, apply_rules, erase_unused, need, need_scalar, rule

__all__ = ["Rule", "apply_rules", "erase_unused", "need", "need_scalar", "rule"]
