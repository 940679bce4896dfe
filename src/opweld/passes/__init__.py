"""Transformations of a module. `pipeline` has their order."""
