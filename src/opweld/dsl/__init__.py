"""The kernel language: typed Python that emits vector code through LLVM."""
