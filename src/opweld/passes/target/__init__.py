"""The passes that prepare a module for one CPU's kernels."""
