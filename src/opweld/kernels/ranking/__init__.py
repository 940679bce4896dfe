"""Sorting and selection, by integer keys."""
