"""PyTorch's side of opweld: the `torch.compile` backend, and `cdist` for eager code."""

from opweld.torch.backend import backend
from opweld.torch.distances import cdist
from opweld.torch.lengths import keep_lengths_dynamic

__all__ = ["backend", "cdist"]

keep_lengths_dynamic()
