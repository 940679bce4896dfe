"""Callers' tensors and containers."""
