"""The kernels, and the registry that importing them fills."""

from opweld.kernels import attention, callbacks, conv, elements, matmul, movement, windows

__all__ = ["attention", "callbacks", "conv", "elements", "matmul", "movement", "windows"]
