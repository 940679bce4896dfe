"""The backend's options."""

from collections.abc import Sequence
from typing import NamedTuple

from opweld.rewrite import Rule


class Settings(NamedTuple):
    fallback: bool = True
    freezing: bool = False
    rules: Sequence[Rule] = ()
