"""Whole runs, from a checked recipe: `train` and `evaluate`. Both open a `session`, and start its `roles`."""
