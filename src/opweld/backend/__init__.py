"""Targets, object code and linking: all that a warm start needs of LLVM."""
