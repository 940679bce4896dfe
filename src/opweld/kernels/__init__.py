"""The kernels, and the registry that importing them fills."""

from opweld.kernels import (
    attention,
    attention_gradients,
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
    "attention_gradients",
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
