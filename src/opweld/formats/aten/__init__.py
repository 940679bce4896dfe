"""PyTorch's ATen graphs to IR."""

from opweld.formats.aten import operators  # noqa: F401  (it fills the table)
