"""PyTorch's side of opweld: the `torch.compile` backend, and `cdist` for eager code."""

from opweld.torch.backend import backend
from opweld.torch.distances import cdist

__all__ = ["backend", "cdist"]
