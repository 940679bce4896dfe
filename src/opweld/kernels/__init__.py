"""The kernels, and the registry that importing them fills."""

from opweld.kernels import (
    attention,
    callbacks,
    conv,
    distance_gradients,
    distances,
    elements,
    matmul,
    movement,
    ordering,
    sums,
    windows,
)

__all__ = [
    "attention",
    "callbacks",
    "conv",
    "distance_gradients",
    "distances",
    "elements",
    "matmul",
    "movement",
    "ordering",
    "sums",
    "windows",
]
