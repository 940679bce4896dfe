"""The host program: the native code that plans a call and launches its kernels."""
