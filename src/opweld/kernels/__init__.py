"""The kernels, and the registry that importing them fills."""

from opweld.kernels import (
    attention,
    callbacks,
    conv,
    cuda,
    depthwise,
    distance_gradients,
    distances,
    elements,
    matmul,
    movement,
    ordering,
    sums,
    windows,
    winograd,
)

__all__ = [
    "attention",
    "callbacks",
    "conv",
    "cuda",
    "depthwise",
    "distance_gradients",
    "distances",
    "elements",
    "matmul",
    "movement",
    "ordering",
    "sums",
    "windows",
    "winograd",
]
