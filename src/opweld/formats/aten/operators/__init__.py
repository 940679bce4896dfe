"""Translations of ATen's operators. Importing fills the table."""

from opweld.formats.aten.operators import (  # noqa: F401
    assertions,
    control,
    creation,
    indexing,
    layers,
    pointwise,
    reductions,
    views,
    windows,
)
