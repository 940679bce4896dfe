"""Pairwise distances and their gradient."""
