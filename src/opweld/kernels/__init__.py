"""The kernels, and the registry that importing them fills."""

from opweld.kernels import attention, conv, elements, matmul, movement, windows

__all__ = ["attention", "conv", "elements", "matmul", "movement", "windows"]
