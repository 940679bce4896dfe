"""What all kernels share: the registry, declarations, fused groups and tasks."""
