"""Resizing and sampling, by tables of taps."""
