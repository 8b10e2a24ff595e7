"""Tensor files, read by mapping them and written one tensor at a time."""
