"""PyTorch's ATen graphs to IR. Importing this fills the table of translations."""

from opweld.formats.aten import (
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

__all__ = [
    "assertions",
    "control",
    "creation",
    "indexing",
    "layers",
    "pointwise",
    "reductions",
    "views",
    "windows",
]
