"""Samplers, on the ranks."""
