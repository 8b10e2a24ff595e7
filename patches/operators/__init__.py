"""The operators that a device may have its own kernels for."""
